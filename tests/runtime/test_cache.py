"""The kernel cache, and what works without it: `jax.export` and executables that were saved."""

import concurrent.futures
import os
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import processes
import pytest
from jax.experimental import serialize_executable
from oracles import KERNEL, assert_close, normal

import jaxfold as jf
from jaxfold._runtime import cache

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache directory, with nothing kept in memory."""
    monkeypatch.setenv("JAXFOLD_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(cache, "_memory", type(cache._memory)())
    monkeypatch.setattr(cache, "MEMORY_ENTRIES", 0)
    return tmp_path / "kernels"


def entry(folder, key):
    return folder / f"{cache.digest(key)}.kernel"


def test_an_entry_is_built_once_and_is_private(folder):
    assert [cache.cached("a", lambda: b"1"), cache.cached("a", lambda: b"2"), cache.cached("b", bytes)] == [
        b"1",
        b"1",
        b"",
    ]
    assert cache.lookup("b") == b"" and cache.lookup("c") is None
    assert folder.stat().st_mode & 0o077 == entry(folder, "a").stat().st_mode & 0o077 == 0


def test_new_source_or_versions_miss(folder, monkeypatch):
    cache.cached("a", lambda: b"old")
    assert jax.__version__ in cache._salt() and cache.SOURCE in cache._salt()
    monkeypatch.setattr(cache, "_salt", lambda: "upgraded")
    assert cache.cached("a", lambda: b"new") == b"new"


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "cut short": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "flipped": lambda path, other: path.write_bytes(path.read_bytes().replace(b"right", b"rigid")),
    "another key's": lambda path, other: other.replace(path),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "a directory": lambda path, other: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(folder, damage):
    cache.cached("a", lambda: b"right")
    cache.cached("b", lambda: b"other")
    DAMAGE[damage](entry(folder, "a"), entry(folder, "b"))
    assert cache.cached("a", lambda: b"again") == b"again"
    assert cache.lookup("a") == (None if damage == "a directory" else b"again")
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}


def test_another_users_entry_is_ignored(folder, monkeypatch):
    cache.cached("a", lambda: b"theirs")
    if os.geteuid() == 0:
        os.chown(entry(folder, "a"), 12345, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert cache.lookup("a") is None


@pytest.mark.parametrize("setting", ["", "file/kernels", "~no-such-user/kernels"])
def test_memory_serves_without_a_usable_directory(folder, monkeypatch, setting):
    monkeypatch.chdir(folder.parent)
    Path("file").touch()
    monkeypatch.setenv("JAXFOLD_CACHE_DIR", setting)
    monkeypatch.setattr(cache, "MEMORY_ENTRIES", 1)
    assert cache.cached("a", lambda: b"1") == cache.cached("a", lambda: b"2") == b"1"
    assert os.listdir() == ["file"]


def test_a_read_only_directory_still_hits(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    cache.cached("a", lambda: b"1")
    monkeypatch.setattr(os, "utime", refuse)  # Permissions would not stop root.
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    assert (cache.cached("a", lambda: b"2"), cache.cached("b", lambda: b"3")) == (b"1", b"3")


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setenv("JAXFOLD_CACHE_BYTES", "50000")
    cache.cached("used", lambda: bytes(1000))
    (folder / "notes.txt").write_text("not an entry")
    for number in range(150):
        cache.cached(str(number), lambda: bytes(1000))
        os.utime(entry(folder, str(number)), (number, number))
        assert cache.lookup("used") and sum(path.stat().st_size for path in folder.glob("*.kernel")) <= 50000
    assert cache.lookup("0") is None and cache.lookup("120") and (folder / "notes.txt").exists()
    monkeypatch.setenv("JAXFOLD_CACHE_BYTES", "1 GB")
    with pytest.raises(ValueError, match="JAXFOLD_CACHE_BYTES must be a number of bytes"):
        cache.cached("new", bytes)


def churn():
    cache.MEMORY_ENTRIES = 0
    for number in np.random.default_rng(os.getpid()).integers(0, 20, 1000).tolist():
        payload = bytes([number]) * 20_000
        assert cache.cached(str(number), lambda payload=payload: payload) == payload


def test_processes_write_read_and_evict_at_once(folder):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: processes.call(churn, JAXFOLD_CACHE_BYTES=200_000), range(2)))
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}


# Across processes

XS = normal(0, (37, 11))


def scaled_sum(xs, scale=2.0):
    return jf.reduce(jf.reducers.sum, xs, prologue=lambda x: scale * x, **KERNEL)


def run_with_persistent_cache(directory):
    jax.config.update("jax_compilation_cache_dir", f"{directory}/jax")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    assert_close(jax.jit(scaled_sum)(XS), 2 * XS.sum(0))
    print("hit" if "/jax/compilation_cache/cache_hits" in events else "miss", "numba" in sys.modules)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxfold_cpu")]
    exported = jax.export.export(jax.jit(scaled_sum), disabled_checks=allowed)(XS)
    Path(directory, "export").write_bytes(exported.serialize())
    compiled = jax.jit(lambda xs: scaled_sum(xs, 3.0)).lower(XS).compile()
    Path(directory, "executable").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))


def run_without_kernel_cache(directory):
    executable = serialize_executable.deserialize_and_load(*pickle.loads(Path(directory, "executable").read_bytes()))
    assert_close(executable(XS), 3 * XS.sum(0))
    assert_close(jax.export.deserialize(bytearray(Path(directory, "export").read_bytes())).call(XS), 2 * XS.sum(0))
    print("numba" in sys.modules)


def test_warm_start_persistent_cache_and_export(folder):
    assert processes.call(run_with_persistent_cache, folder.parent) == "miss True\n"
    assert processes.call(run_with_persistent_cache, folder.parent) == "hit False\n"
    # Lowering builds the kernel again, to the same bytes.
    assert processes.call(run_with_persistent_cache, folder.parent, JAXFOLD_CACHE_DIR="") == "hit True\n"
    # What this process would compile for plays no part.
    settings = {"JAXFOLD_CACHE_DIR": "", "NUMBA_CPU_NAME": "generic"}
    assert processes.call(run_without_kernel_cache, folder.parent, **settings) == "False\n"


def test_clearing_jaxs_caches_empties_the_memory(folder, monkeypatch):
    monkeypatch.setenv("JAXFOLD_CACHE_DIR", "")
    monkeypatch.setattr(cache, "MEMORY_ENTRIES", 1)
    assert cache.cached("a", lambda: b"1") == cache.lookup("a")
    jax.clear_caches()
    assert cache.lookup("a") is None


def test_eager_calls_compile_once_for_each_structure(folder):
    assert_close(scaled_sum(XS, 3.0), 3 * XS.sum(0))
    compilations = []

    def listen(event, seconds, **_):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert_close(scaled_sum(XS, 3.0), 3 * XS.sum(0))
        assert not compilations
        assert_close(scaled_sum(XS, 5.0), 5 * XS.sum(0))
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
