"""`fuse`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxfold._errors import UnsupportedError
from jaxfold._frontend.arguments import check_implementation
from jaxfold._frontend.names import call_name
from jaxfold._fuse.notes import tell, why_nothing
from jaxfold._fuse.plan import Fusion
from jaxfold._fuse.program import PlainProgram
from jaxfold._fuse.run import Binder
from jaxfold._pipeline.build import room_to_build
from jaxfold._types import Arrays, Implementation, Tree
from jaxfold._validation import check_function

P = ParamSpec("P")
T = TypeVar("T")
_ARRAY = object()  # Holds the place of one among the results.


@overload
def fuse(fn: Callable[P, T], *, implementation: Implementation = None) -> Callable[P, T]: ...
@overload
def fuse(*, implementation: Implementation = None) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def fuse(fn: object = ..., *, implementation: Implementation = None) -> object:
    """A function with the signature and the meaning of `fn`, whose large intermediate arrays are never stored.

    Reductions, contractions and scatters of arrays that are computed from smaller ones become folds, and so do scans.
    The rest, and whatever would get slower, is left to XLA. `jaxfold.explain` tells which is which. Take derivatives
    of the fused function, and call it under `jax.jit`: each call traces `fn` again.

    Args:
        fn: Any function that `jax.jit` could trace. Arguments and results that are not arrays pass through as they
            are. If it is left out, the result is a decorator.
        implementation: For the calls that are made. "kernel" also fuses all that it can, whatever the sizes, and
            raises `UnsupportedError` if that is nothing.
    """
    check_implementation(implementation)
    if fn is ...:
        return functools.partial(fuse, implementation=implementation)
    check_function("fn", fn)
    function = cast(Callable[..., Tree], fn)

    # An object's own attributes are not copied, since they would go stale.
    @functools.wraps(function, updated=())
    def fused(*args: Tree, **kwargs: Tree) -> Tree:
        args, kwargs = tuple(map(_as_jax, args)), {name: _as_jax(value) for name, value in kwargs.items()}
        returned: list[Tree] = []

        def of_nothing() -> list[jax.Array]:
            leaves, structure = jax.tree.flatten(function(*args, **kwargs))
            returned[:] = structure, [_ARRAY if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        arrays = iter(_results(jax.make_jaxpr(of_nothing)(), implementation, call_name("fuse", function)))
        structure, leaves = returned
        return jax.tree.unflatten(structure, [jnp.asarray(next(arrays)) if x is _ARRAY else x for x in leaves])

    return fused


def _results(closed: ClosedJaxpr, implementation: Implementation, name: str) -> Arrays:
    with room_to_build():
        fusion = Fusion(PlainProgram(closed), implementation)
        tell(fusion, name)
        if fusion.parts and (kept := fusion.opened_in_vain):  # With their rules, XLA stores less.
            fusion = Fusion(PlainProgram(closed, kept), implementation)
    if fusion.parts:
        return Binder(fusion, implementation, name)(closed.consts)
    if implementation == "kernel":
        problem = f"{name} found nothing to fuse: {why_nothing(fusion)}."
        raise UnsupportedError(f"{problem} With implementation=None it runs as it is.")
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts)


def _as_jax(argument: Tree) -> Tree:
    """NumPy would compute on its own arrays at once. Any other argument stays the object that it is."""
    is_numpy = lambda leaf: (
        isinstance(leaf, np.ndarray) and (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    )
    if not any(map(is_numpy, jax.tree.leaves(argument))):
        return argument
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_numpy(leaf) else leaf, argument)
