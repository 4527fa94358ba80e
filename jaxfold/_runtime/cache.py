"""Compiled kernels by key, in memory and on disk. A disk that fails in any way only costs a compilation.

An entry is one file: a checksum of its name and payload, then the payload. It is written under a temporary name and
renamed, so processes need no lock. The least recently used entries go when the directory outgrows its limit.
"""

import collections
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import stat
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from jax.extend.backend import register_backend_cache

DEFAULT_LIMIT = 512 << 20
MEMORY_ENTRIES = 256

_CHECKSUM_BYTES = 32
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+)?")

_lock = threading.Lock()


class _Memory:
    """The most recently used entries, until `jax.clear_caches()`."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[str, bytes] = collections.OrderedDict()
        register_backend_cache(self, "jaxfold's kernels")

    def remember(self, name: str, payload: bytes) -> None:
        with _lock:
            self.entries[name] = payload
            self.entries.move_to_end(name)
            if len(self.entries) > MEMORY_ENTRIES:
                self.entries.popitem(last=False)

    def cache_clear(self) -> None:
        with _lock:
            self.entries.clear()


_memory = _Memory()
_allowances: dict[Path, int] = {}  # The bytes that this process may write to a directory before it measures it again.


def _source_digest() -> str:
    package, total = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        with contextlib.suppress(OSError):
            total.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes())
    return total.hexdigest()


# Read at import, since the files may be upgraded while the old code still runs.
SOURCE = _source_digest()


@functools.cache
def _salt() -> str:
    return " ".join([SOURCE, *map(importlib.metadata.version, ("jax", "jaxlib", "numba", "llvmlite"))])


def digest(key: str) -> str:
    """A hash of `key`, of jaxfold's source and of the versions of its dependencies."""
    return hashlib.sha256(f"{_salt()}\0{key}".encode()).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this key, in this process or an earlier one. The key must determine it."""
    payload = lookup(key)
    if payload is None:
        payload, name = build(), digest(key)
        _memory.remember(name, payload)
        with contextlib.suppress(OSError):
            _write(name, payload)
    return payload


def lookup(key: str) -> bytes | None:
    name = digest(key)
    payload = _memory.entries.get(name)
    if payload is None:
        with contextlib.suppress(OSError):
            payload = _read(name)
    if payload is not None:
        _memory.remember(name, payload)
    return payload


def directory() -> Path | None:
    """Where entries are stored; None if JAXFOLD_CACHE_DIR is empty or the user has no home."""
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    chosen = os.environ.get("JAXFOLD_CACHE_DIR", os.path.join(os.environ.get("XDG_CACHE_HOME") or default, "jaxfold"))
    try:
        return Path(chosen).expanduser() if chosen else None
    except RuntimeError:
        return None


def _limit() -> int:
    text = os.environ.get("JAXFOLD_CACHE_BYTES") or str(DEFAULT_LIMIT)
    if not text.isdecimal():
        raise ValueError(f"JAXFOLD_CACHE_BYTES must be a number of bytes, such as {DEFAULT_LIMIT}, but is {text!r}.")
    return int(text)


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _read(name: str) -> bytes | None:
    if (folder := directory()) is None:
        return None
    path = folder / f"{name}.kernel"
    with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        # Entries are machine code, so one that another user made is not trusted.
        if not stat.S_ISREG(status.st_mode) or status.st_uid not in (0, os.geteuid()):
            return None
        checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    if checksum != _checksum(name, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


def _write(name: str, payload: bytes) -> None:
    folder, limit, entry = directory(), _limit(), _checksum(name, payload) + payload
    if folder is None or len(entry) > limit:
        return
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(prefix=f"{name}.kernel.", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(temporary, folder / f"{name}.kernel")
    finally:
        Path(temporary).unlink(missing_ok=True)
    with _lock:
        _allowances[folder] = _allowances.get(folder, 0) - len(entry)
        if _allowances[folder] < 0:
            _allowances[folder] = min(limit // 16, limit - _trim(folder, limit - limit // 16, keep=name))


def _trim(folder: Path, limit: int, keep: str) -> int:
    """Removes the oldest entries and abandoned temporary files until `limit` holds. Returns the bytes that remain."""
    files = []
    for path in folder.iterdir():
        if _OUR_FILES.fullmatch(path.name):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if total > limit and path.stem != keep:
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                total -= size
    return total
