"""The exception and the warning that users can catch."""

import warnings

from jax.extend import source_info_util


class UnsupportedError(NotImplementedError):
    """No kernel can be generated for a valid call made with `implementation="kernel"`."""


class FallbackWarning(UserWarning):
    """A call runs as plain XLA operations because no kernel can be generated for it."""


UnsupportedError.__module__ = FallbackWarning.__module__ = "jaxfold"


def fall_back(reason: str, implementation: str | None) -> None:
    """Tells the user that the current call has no kernel: by an error if one was asked for, and else by a warning."""
    line = source_info_util.summarize(source_info_util.current())
    problem = f"No kernel can be made for the jaxfold call{f' at {line}' if line else ''}: {reason}."
    if implementation == "kernel":
        raise UnsupportedError(f"{problem} With implementation=None it runs as plain XLA.") from None
    if implementation is None:
        warnings.warn(f'{problem} It runs as plain XLA; implementation="xla" accepts that.', FallbackWarning, 2)
