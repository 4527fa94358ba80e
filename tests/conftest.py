"""One suite, three back ends: `--backend` chooses what every kernel in it is compiled for."""

import dataclasses
import gc
import os
import tempfile

import jax
import pytest

# Each marker's description, and the back ends that its tests run on.
MARKERS = {
    "large": ("too large for the simulator", ("cpu", "cuda")),
    "cpu_only": ("tests the CPU back end itself, or runs no kernel", ("cpu",)),
    "cuda_only": ("tests the CUDA back end itself", ("sim", "cuda")),
    "simulated": ("needs the PTX simulator", ("sim",)),
}


def pytest_addoption(parser):
    description = "run kernels on the CPU, as PTX in the simulator, or on a GPU"
    parser.addoption("--backend", choices=("cpu", "sim", "cuda"), default="cpu", help=description)
    parser.addoption("--thorough", action="store_true", help="also run the slow tests that others mostly cover")


def pytest_configure(config):
    for name, (description, backends) in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {description}; runs with --backend {' or '.join(backends)}")
    config.addinivalue_line("markers", "thorough: slow, and mostly covered by others; runs with --thorough")
    if "JAXFOLD_CACHE_DIR" not in os.environ:
        directory = tempfile.TemporaryDirectory(prefix="jaxfold-tests-")
        config.add_cleanup(directory.cleanup)
        os.environ["JAXFOLD_CACHE_DIR"] = directory.name

    gc.set_threshold(50_000)  # Tracing makes many small objects, and frequent collections cost a twentieth of the time.
    backend = config.getoption("backend")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_platforms", "cuda,cpu" if backend == "cuda" else "cpu")
    if backend != "cpu":
        # The kernels, and on a GPU the plain-JAX oracles, would otherwise round their float32 dots to TF32.
        jax.config.update("jax_default_matmul_precision", "highest")
    from jaxfold._pipeline import build

    build.VERIFY = True
    if backend == "sim":
        import ptxsim

        ptxsim.replace_cpu_kernels()


def pytest_collection_modifyitems(config, items):
    backend = config.getoption("backend")
    excluded = {name for name, (_, backends) in MARKERS.items() if backend not in backends}
    excluded |= set() if config.getoption("thorough") else {"thorough"}
    dropped = {item for item in items if any(marker.name in excluded for marker in item.iter_markers())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def full_tiles(monkeypatch):
    """Plans for a GPU of one multiprocessor, so that small arrays get the tiles that large ones would."""
    from jaxfold._pipeline import decide

    usual = decide.TARGETS["cuda"]
    small = lambda client: dataclasses.replace(usual(client), multiprocessors=1)
    monkeypatch.setitem(decide.TARGETS, "cuda", small)


@pytest.fixture
def default_precision():
    """For CUDA the suite asks for the highest precision, under which no kernel rounds a factor."""
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture(params=[pytest.param(80, marks=pytest.mark.thorough), 90], ids="sm_{}".format)
def capability(request, backend):
    """Each kind of tensor core in the simulator. A real GPU has only its own, and gives None."""
    if backend != "sim":
        yield pytest.skip("only the simulator can be another GPU") if request.param != 90 else None
        return
    import ptxsim

    with ptxsim.configured(capability=request.param):
        yield request.param


@pytest.fixture
def backend(request):
    return request.config.getoption("backend")
