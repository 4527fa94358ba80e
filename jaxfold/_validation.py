"""Checks of the arguments that are not arrays, for `Reducer` and the calls alike."""

import numpy as np


def check_function(name: str, function: object, *, optional: bool = False) -> None:
    if not callable(function) and not (optional and function is None):
        raise TypeError(f"{name} must be a function{' or None' * optional}, got {type(function).__name__}")


def check_fn(fn: object) -> None:
    """For the tools, which take a function and then its arguments."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}; pass its arguments after it")


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, int | np.bool_ | np.integer):
            raise TypeError(f"{name} must be True or False, known while tracing; got {type(flag).__name__}")
