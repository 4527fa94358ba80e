"""`fuse`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._errors import UnsupportedError
from jaxfold._frontend.arguments import check_implementation
from jaxfold._frontend.names import call_name
from jaxfold._fuse.notes import tell, why_nothing
from jaxfold._fuse.plan import Fusion
from jaxfold._fuse.program import Program
from jaxfold._fuse.run import Run
from jaxfold._types import Implementation, Tree
from jaxfold._validation import check_function

P = ParamSpec("P")
T = TypeVar("T")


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

        def of_nothing() -> list[Tree]:
            returned[:] = jax.tree.flatten(function(*args, **kwargs))
            return [leaf for leaf in returned[0] if isinstance(leaf, jax.Array)]

        closed = jax.make_jaxpr(of_nothing)()
        fusion, name = Fusion(Program(closed), implementation), call_name("fuse", function)
        tell(fusion, name)
        if implementation == "kernel" and not fusion.parts:
            raise UnsupportedError(
                f"{name} found nothing to fuse: {why_nothing(fusion)}. With implementation=None, XLA runs it."
            )
        results = iter(
            Run(fusion, implementation, name).results()
            if fusion.parts
            else jax.core.eval_jaxpr(closed.jaxpr, closed.consts)
        )
        leaves, structure = returned
        return jax.tree.unflatten(
            structure, [jnp.asarray(next(results)) if isinstance(x, jax.Array) else x for x in leaves]
        )

    return fused


def _as_jax(argument: Tree) -> Tree:
    """NumPy would compute on its own arrays at once. Any other argument stays the object that it is."""
    is_numpy = lambda leaf: (
        isinstance(leaf, np.ndarray) and (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    )
    if not any(map(is_numpy, jax.tree.leaves(argument))):
        return argument
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_numpy(leaf) else leaf, argument)
