"""What the pipeline asks of a back end. A target answers with data, and never calls the planner or the lowering."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import jax

from jaxfold._config.schedule import Limits, Strategy
from jaxfold._ir.nodes import Kernel, Program
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import Space
from jaxfold._types import Arrays, Shaped

Programs = Iterable[tuple[str, Callable[[], Program]]]  # The key of each custom call, and what builds it.


class Client(Protocol):
    """One of JAX's back ends, whose own type has no public name."""

    def devices(self) -> Sequence[jax.Device]: ...


class Target(Protocol):
    @property
    def device(self) -> str:
        """Names the kind of device, for people and for tunings."""

    @property
    def limits(self) -> Limits:
        """What lowering and the passes must keep to."""

    @property
    def workers(self) -> tuple[int, str]:
        """How many tasks the device can run side by side, and what it calls the things that run them."""

    def strategies(self, loop: Planned) -> Iterator[Strategy]:
        """All that are right for the loop, perhaps with repeats. The first is the default."""

    def loses_to_xla(self, loop: Planned, kernels: Sequence[Planned], programs: Programs) -> str | None:
        """Why plain XLA would run `loop` faster than the kernels that were planned for it, if it would."""

    def space(self, loop: Planned) -> Space:
        """The configs of a loop that is one kernel."""

    def select(self, kernels: Iterator[Kernel]) -> Kernel:
        """The best of one loop's kernels by the target's model. Each is made only when it is asked for."""

    def call(
        self,
        key: str,
        build: Callable[[], Program],
        operands: Arrays,
        results: Sequence[Shaped],
        aliases: Mapping[int, int],
    ) -> Arrays:
        """Runs the program as one custom call. `key` identifies it, so a cached one need not be built."""

    def describe(self, program: Program, code: bool) -> list[str]:
        """Lines for `explain`: the resources that the program takes, and its code if asked for."""
