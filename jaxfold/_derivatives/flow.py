"""Which operands and state leaves a derivative can flow from."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr

from jaxfold._jaxpr.dependencies import Sources, through_floats, union
from jaxfold._loop.reach import Reach, input_sources
from jaxfold._loop.spec import Loop, Part


def _differentiable(jaxpr: Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
    return through_floats(jaxpr, inputs, stops=["stop_gradient"]).results


def result_sources(part: Part, *states: Sequence[Sources]) -> list[Sources]:
    return _differentiable(part.jaxpr, input_sources(part, *states))


def any_result_sources(part: Part, *states: Sequence[Sources]) -> Sources:
    return union(result_sources(part, *states))


def own_sources(count: int, first: int = 0) -> list[Sources]:
    """The sources of a state before any step. Leaf `n` is the source `~n`, since operand `n` is the source `n`."""
    return [frozenset({~leaf}) for leaf in range(first, first + count)]


def flow_of(loop: Loop) -> Reach:
    return Reach(loop, _differentiable, own_sources(len(loop.state_avals)))


def reached(sources: Sequence[Sources], moving: Sequence[int]) -> list[int]:
    """The numbers of the entries that one of the operands in `moving` reaches."""
    return [number for number, found in enumerate(sources) if not found.isdisjoint(moving)]
