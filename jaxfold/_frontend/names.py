"""Names a call for people, as in a profiler's rows."""

import functools

import jax


def call_name(call: str, *functions: object, reducer: object = None) -> str:
    """The call and the first of the user's functions that is given, such as "reduce Model score"."""
    combiners = [getattr(member, "combine", None) for member in jax.tree.leaves(reducer)]
    # The built-in reducers are made of helpers, whose names would say nothing.
    combiners = [f for f in combiners if not str(getattr(f, "__module__", "")).startswith("jaxfold.")]
    function = next((f for f in (*functions, *combiners) if callable(f)), None)
    if function is None:
        return call
    while isinstance(function, functools.partial):
        function = function.func
    own = str(getattr(function, "__name__", type(function).__name__))
    # The outermost function or class around it tells `step` from `step`, and is all that a lambda has.
    around = str(getattr(function, "__qualname__", "")).split(".")[:-1]
    return " ".join([call, *(name for name in (*around[:1], own) if name != "<lambda>")])
