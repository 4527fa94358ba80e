"""What the back ends share at run time: the built handlers and the kernel cache."""

from pathlib import Path


def library_path(name: str) -> Path:
    """The shared library built from `cuda_src/<name>.cc`."""
    # An editable install keeps the sources and the built libraries in different directories.
    for directory in __path__:
        path = Path(directory, f"lib{name}.so")
        if path.exists():
            return path
    raise ImportError(f"jaxfold's handler lib{name}.so was not built. Install jaxfold again with pip.")
