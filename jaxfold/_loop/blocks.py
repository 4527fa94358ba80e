"""Finds out whether a flat loop can fold a whole block of steps with the reductions that hardware has."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._jaxpr.copies import is_zero, producer, relabels, source
from jaxfold._jaxpr.equations import FEW_TERMS, INDEXED_READS, reduced_size
from jaxfold._loop.inline import equations
from jaxfold._loop.spec import L, Loop, Part, fold_p, scatter_p

_NATIVE = {"add": "add", "add_any": "add", "mul": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_CONTROL = {"while", "cond", fold_p.name, scatter_p.name}


def is_costly(part: Part) -> bool:
    """Whether the function holds a loop or a sizeable reduction, beside which a test to skip it costs nothing."""
    return any(map(is_costly_equation, equations(part.jaxpr)))


def has_control(part: Part) -> bool:
    return any(eqn.primitive.name in (*_CONTROL, "scan") for eqn in equations(part.jaxpr))


def is_costly_equation(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CONTROL or reduced_size(eqn) > FEW_TERMS


def nested_steps(part: Part) -> int:
    """How many steps the longest chain of loops inside the function takes; 1 if it has none."""
    loops = (eqn.params["loop"] for eqn in equations(part.jaxpr) if eqn.primitive in (fold_p, scatter_p))
    return max([1, *(loop.length * nested_steps(loop.part("step")) for loop in loops)])


def has_windows(loop: Loop, axes: Collection[int]) -> bool:
    """Whether the start and the stop both differ between the points along these grid axes."""
    return loop.bounds is not None and all(own & set(axes) for own in loop.bound_axes())


def _last_operation(part: Part, leaf: int) -> tuple[str, Atom] | None:
    """`(op, other)` if result `leaf` is `op(that leaf of the first state, other)`."""
    jaxpr, own = part.jaxpr, part.jaxpr.invars[len(part.uses) + leaf]
    eqn = producer(jaxpr, source(jaxpr, jaxpr.outvars[leaf]))
    inputs = [source(jaxpr, atom) for atom in eqn.invars] if eqn else []
    if eqn is None or eqn.primitive.name not in _NATIVE or not any(atom is own for atom in inputs):
        return None
    name = _NATIVE[eqn.primitive.name]
    if name != "add" and jnp.issubdtype(aval_of(own).dtype, jnp.complexfloating):
        return None
    return name, inputs[inputs[0] is own]


def looked_up(part: Part) -> set[int]:
    """The operands of which the function reads only slices, at indices that it computes."""
    jaxpr, whole = part.jaxpr, [*part.jaxpr.outvars]
    for eqn in jaxpr.eqns:
        if not relabels(eqn):
            whole += eqn.invars[eqn.primitive in INDEXED_READS :]
    read = {id(source(jaxpr, atom)) for atom in whole}
    return {number for number, var in zip(part.uses, jaxpr.invars) if id(var) not in read}


def step_operations(loop: Loop) -> list[str] | None:
    """The operation of each leaf, if all that a step does to the state is `leaf = op(leaf, f(views))`."""
    step = loop.part("step")
    stateful = step.stateful
    found = [_last_operation(step, leaf) for leaf in range(len(loop.state_avals))]
    names = [pair[0] for pair in found if pair is not None and pair[1] not in stateful]
    return names if len(names) == len(found) == len(step.jaxpr.outvars) else None


def pivots(loop: Loop) -> dict[int, str | None] | None:
    """The leaves of the total that `share` reads, in an order in which a block can find them; None if there is none.

    Each has the operation that combines it, or else None: it is the sum of shares that read only earlier ones.
    """
    count, combine, share = len(loop.state_avals), loop.part("combine"), loop.part("share")
    read = np.flatnonzero(share.reads([True] * count)[count:]).tolist()
    found: dict[int, str | None] = {}
    for leaf in read:
        pair = _last_operation(combine, leaf)
        if pair is not None and pair[1] is combine.jaxpr.invars[len(combine.uses) + count + leaf]:
            found[leaf] = pair[0]
    while waiting := [leaf for leaf in read if leaf not in found]:
        needs = {leaf: share.reads([other == leaf for other in range(count)]) for leaf in waiting}
        ready = [
            leaf for leaf in waiting if any(needs[leaf][:count]) and not any(needs[leaf][count + n] for n in waiting)
        ]
        if not ready:
            return None
        found |= dict.fromkeys(ready)
    return found


def step_shares(loop: Loop) -> Part:
    """From the views and the total to what one step contributes."""
    share, lift = loop.part("share"), loop.part("lift")
    return loop.replace(step=lambda views, total: share(views, lift(views), total)).traced().part("step")


def nonzero_results(part: Part) -> list[int]:
    return [number for number, result in enumerate(part.jaxpr.outvars) if not is_zero(part.jaxpr, result)]


def sums_shares(loop: Loop) -> bool:
    """Whether the final state is just the sum of the steps' shares, as that of a compensated sum from zero is."""
    if not loop.share or loop.stacked_dims or pivots(loop) != {}:
        return False
    starts = (loop.part(name).jaxpr for name in ("enter", "identity"))
    return all(is_zero(jaxpr, leaf) for jaxpr in starts for leaf in jaxpr.outvars)


def with_block_form(loop: L) -> L:
    """The same loop, with a `share` just if it can fold whole blocks. It may no longer be differentiated.

    One is made only if each leaf is a plain reduction of terms that do not read the state.
    """
    if loop.combine and not loop.share and loop.state_avals and (names := step_operations(loop)):
        step, identity = loop.part("step"), loop.part("identity")
        blocked = loop.replace(
            step=None,
            lift=lambda views: step(views, identity(views)),
            share=lambda views, part, total: [a if op == "add" else b for op, a, b in zip(names, part, total)],
        ).traced()
        return loop if pivots(blocked) is None else blocked
    if loop.share and (not loop.state_avals or pivots(loop) is None):
        return loop.replace(lift=None, share=None)
    return loop
