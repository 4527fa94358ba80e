"""Variables that only repeat another one."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.backend import register_backend_cache
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxfold._jaxpr.atoms import Atom, aval_of

RELABELLINGS = {"squeeze", "broadcast_in_dim", "convert_element_type"}
_CACHED_JAXPRS = 16  # Questions come in runs, about the ten functions of one loop.


def relabels(eqn: JaxprEqn) -> bool:
    """Whether the equation changes only dimensions of size 1, or a weak type."""
    if eqn.primitive.name not in RELABELLINGS:
        return False
    before, after = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
    return (before.size, before.dtype) == (after.size, after.dtype)


def keeps_elements(eqn: JaxprEqn) -> bool:
    """Whether the equation only adds or removes dimensions of size 1, or casts to a float at least as precise."""
    name = eqn.primitive.name
    if name not in RELABELLINGS and name not in ("reshape", "reduce_sum", "copy"):
        return False
    before, after = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
    if name == "convert_element_type":
        are_real = all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (before, after))
        return before.dtype == after.dtype or (are_real and after.dtype.itemsize > before.dtype.itemsize)
    order = eqn.params.get("dimensions" if name == "reshape" else "broadcast_dimensions") or ()
    return list(order) == sorted(order) and [n for n in before.shape if n != 1] == [n for n in after.shape if n != 1]


def spreads(eqn: JaxprEqn) -> bool:
    """Whether the equation `keeps_elements`, or broadcasts a single one."""
    return keeps_elements(eqn) or (eqn.primitive.name == "broadcast_in_dim" and aval_of(eqn.invars[0]).size == 1)


def source(jaxpr: Jaxpr, atom: Atom, through: Callable[[JaxprEqn], bool] = relabels) -> Atom:
    """What `atom` is made from by such equations alone."""
    while (eqn := producer(jaxpr, atom)) is not None and through(eqn):
        atom = eqn.invars[0]
    return atom


def is_zero(jaxpr: Jaxpr, atom: Atom) -> bool:
    return isinstance(found := source(jaxpr, atom, spreads), Literal) and bool(found.val == 0)


def copy_among(jaxpr: Jaxpr, atom: Atom, candidates: Sequence[Atom]) -> int | None:
    """The number of a candidate that is sure to equal `atom`."""

    def described(atom: Atom) -> tuple[object, ...]:
        return id(source(jaxpr, atom, keeps_elements)), aval_of(atom).shape, aval_of(atom).dtype

    wanted = described(atom)
    return next((number for number, candidate in enumerate(candidates) if described(candidate) == wanted), None)


def producer(jaxpr: Jaxpr, atom: Atom) -> JaxprEqn | None:
    """The equation whose first result this is."""
    return _producers(jaxpr).get(id(atom))


@functools.lru_cache(maxsize=_CACHED_JAXPRS)
def _producers(jaxpr: Jaxpr) -> dict[int, JaxprEqn]:
    return {id(eqn.outvars[0]): eqn for eqn in jaxpr.eqns if eqn.outvars}


register_backend_cache(_producers, "jaxfold producers")
