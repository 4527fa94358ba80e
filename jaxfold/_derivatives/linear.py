"""The derivative of a loop at one point, which `tangent` applies and `transpose` applies backwards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfold._derivatives.flow import flow_of, reached
from jaxfold._loop.operands import Handle, Views
from jaxfold._loop.spec import Function, Loop


class Linear(NamedTuple):
    """The linear map from the tangents of the operands `moving` to those of the outputs `results`.

    The loop also has outputs of the primal loop as operands, which none of its functions reads. Operands that hold
    the same array move together, and have one tangent.
    """

    loop: Loop
    moving: tuple[int, ...]
    results: tuple[int, ...]
    totals: tuple[Handle | None, ...]  # For each state leaf, the operand with its final value, if that is needed.
    history: tuple[Handle | None, ...]  # For each state leaf, the operand with its value after each step, if any.

    @property
    def moving_arrays(self) -> list[int]:
        """Which of the loop's `values` have tangents."""
        return sorted({self.loop.array_numbers[number] for number in self.moving})

    @property
    def finals(self) -> list[int]:
        return [result for result in self.results if result < self.loop.final_count]

    @property
    def stacked(self) -> list[int]:
        """The other results, by their numbers among the results of `step`."""
        shift = len(self.loop.state_avals) - self.loop.final_count
        return [result + shift for result in self.results if result >= self.loop.final_count]

    @property
    def moving_leaves(self) -> list[int]:
        return reached(flow_of(self.loop).state, self.moving)

    def total(self, views: Views) -> list[jax.Array]:
        """The final state, with zeros in the leaves that no derivative reads."""
        pairs = zip(self.totals, self.loop.state_avals)
        return [jnp.zeros(aval.shape, aval.dtype) if saved is None else views[saved] for saved, aval in pairs]

    def share_of(self, name: str) -> Function:
        """What the result of `enter` or `lift` contributes to the final state."""
        return lambda views: self.loop.part("share")(views, self.loop.part(name)(views), self.total(views))
