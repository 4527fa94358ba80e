"""Which operands reach the state and the outputs of a traced loop, after any number of steps."""

from collections.abc import Callable, Collection, Sequence

from jax.extend.core import Jaxpr

from jaxfold._jaxpr.dependencies import Dependencies, Sources, fixed_point, needed_sources, union
from jaxfold._loop.rewrite import without_printing
from jaxfold._loop.spec import Loop, Part

# From the sources of a jaxpr's inputs to those of its results.
Analysis = Callable[[Jaxpr, Sequence[Sources]], list[Sources]]


def input_sources(part: Part, *states: Sequence[Sources]) -> list[Sources]:
    """Operand `n` is the source `n`."""
    return [frozenset({number}) for number in part.uses] + [leaf for state in states for leaf in state]


class Reach:
    """`seeds` are sources that the leaves of the state have besides those that `enter` gives them."""

    def __init__(self, loop: Loop, analysis: Analysis, seeds: Sequence[Sources] | None = None) -> None:
        self._loop, self._analysis = loop, analysis
        entered = self._results("enter")
        start = entered if seeds is None else list(map(union, zip(entered, seeds)))
        self.state: list[Sources] = fixed_point(lambda state: self._results("step", state), start)

    @property
    def outputs(self) -> list[Sources]:
        stacked = self._results("step", self.state)[len(self.state) :] if self._loop.stacked_dims else []
        return self._results("leave", self.state) + stacked

    @property
    def ending(self) -> Sources:
        """What decides where the loop ends."""
        return self._results("until", self.state)[0] if self._loop.until else frozenset()

    def _results(self, name: str, *states: Sequence[Sources]) -> list[Sources]:
        part = self._loop.part(name)
        return self._analysis(part.jaxpr, input_sources(part, *states))


def varying_leaves(loop: Loop, operands: Collection[int]) -> list[bool]:
    """Which leaves of the state may differ between two points that differ only in their views of these operands."""
    if loop.key or loop.share or not _choosers(loop).isdisjoint(operands):
        return [True] * len(loop.state_avals)
    reach = Reach(loop, lambda jaxpr, inputs: Dependencies(jaxpr, inputs).results)
    ending = reach.ending
    return [not (sources | ending).isdisjoint(operands) for sources in reach.state]


def varying_outputs(loop: Loop, operands: Collection[int]) -> list[bool]:
    """Which outputs depend on these operands."""
    loop = without_printing(loop)
    if loop.effects:  # They would be repeated.
        return [True] * len(loop.out_dims)
    choosers, count = _choosers(loop), loop.final_count
    choosers |= Reach(loop, needed_sources).ending if loop.until else frozenset()
    outputs = Reach(loop, needed_sources, [choosers] * len(loop.state_avals)).outputs
    outputs[count:] = [sources | choosers for sources in outputs[count:]]
    return [not sources.isdisjoint(operands) for sources in outputs]


def _choosers(loop: Loop) -> Sources:
    """The operands that decide which steps run."""
    return frozenset(n for name, part in loop.functions() if name in ("bounds", "guard", "key") for n in part.uses)
