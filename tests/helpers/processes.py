"""Runs code in a new Python process, for what a process does only once or might not survive."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

HELPERS = Path(__file__).parent
CHECKOUT = HELPERS.parents[1]


def python(*arguments, **variables):
    """The output of a Python that can import the helpers. It must succeed."""
    path = os.pathsep.join(filter(None, [str(HELPERS), os.environ.get("PYTHONPATH")]))
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": path,
        **{k: str(v) for k, v in variables.items()},
    }
    command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=HELPERS, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def call(function, *arguments, **variables):
    """Calls a test module's function in a new process, and returns what it prints. Arguments arrive as strings."""
    file, name = Path(inspect.getfile(function)), function.__name__
    code = f"import sys; sys.path.append({str(file.parent)!r}); from {file.stem} import {name}; {name}(*sys.argv[1:])"
    return python("-c", code, *arguments, **variables)
