"""What `reduce`, `accumulate` and `segment_reduce` have in common: a reducer applied along a walk."""

from collections.abc import Callable, Hashable

import jax

from jaxfold._frontend.arguments import as_array_for, broadcasts_to, taking
from jaxfold._frontend.draft import Reader
from jaxfold._frontend.mesh import bind_split
from jaxfold._frontend.reducer import TracedReducer
from jaxfold._frontend.tracing import Traced, Type, fit, leaves_like
from jaxfold._frontend.walk import Walk
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays, Tree
from jaxfold._validation import check_function


class Reduction:
    def __init__(self, reducer: Tree, walk: Walk, prologue: Callable[[Tree], Tree] | None, init: Tree = None) -> None:
        check_function("prologue", prologue, optional=True)
        self.walk = walk
        self._prologue = (
            None if prologue is None else Traced("prologue", taking("prologue", prologue, "element"), walk.element_type)
        )
        self.reducer = TracedReducer(reducer, walk.element_type if self._prologue is None else self._prologue.result)
        self._position = walk.position(int) if self.reducer.positional else None
        self._init = None
        if init is not None:
            leaves = leaves_like("init", init, "the reducer's state, as return_state gives it", self.reducer.state)
            self._init = [self._init_reader(leaf, target) for leaf, target in zip(leaves, self.reducer.types)]

    def _init_reader(self, value: object, target: Type) -> Reader:
        array, rows = as_array_for("init", value, target.dtype), self.walk.rows
        count, full = len(rows), rows + target.shape
        leads = array.shape[:count] == rows and broadcasts_to(array.shape[count:], target.shape)
        if not leads and not broadcasts_to(array.shape, full):
            raise ValueError(f"init has a leaf of shape {array.shape}, which does not broadcast to the state's {full}")
        if not leads:
            array = array.reshape((1,) * (len(full) - array.ndim) + array.shape)
        return self.walk.add(array, grid=range(count))

    def _input(self, views: Views) -> tuple[Tree, jax.Array | None]:
        element = self.walk.element(views)
        if self._prologue is not None:
            element = self._prologue(element)
        return element, None if self._position is None else self._position(views)

    def enter(self, views: Views) -> list[jax.Array]:
        if self._init is None:
            return self.reducer.identity()
        given = [fit("init", read(views), target) for read, target in zip(self._init, self.reducer.types)]
        return given + self.reducer.identity()[len(given) :]

    def step(self, views: Views, state: Arrays) -> list[jax.Array]:
        return self.reducer.update(state, *self._input(views))

    def loop(self) -> Loop:
        """The loop that folds the elements that `where` keeps, and leaves with the state."""
        reducer = self.reducer
        identity = lambda views: reducer.identity()
        loop = self.walk.loop.replace(
            enter=identity if self._init is None else self.enter,
            guard=self.walk.guard,
            step=self.step,
            identity=identity,
            combine=lambda views, first, second: reducer.combine(first, second),
        )
        # Positions start again in a resumed call, so they no longer tell the parts of a total apart.
        if not reducer.has_share or (reducer.positional and self._init is not None):
            return loop
        return loop.replace(
            step=self.step if reducer.has_update else None,
            lift=lambda views: reducer.lift(*self._input(views)),
            share=lambda views, part, total: reducer.share(part, total),
        )

    def bind(self, loop: Loop, axis_name: Hashable | None) -> list[jax.Array]:
        """Runs `loop`, whose loop axis is split over the mesh axis `axis_name` unless that is None."""
        if axis_name is None:
            return dispatch(loop)
        if len(self.walk.axes) != 1:
            raise ValueError(f"axis_name needs a single axis, got axis={self.walk.axes}")
        return bind_split(loop, axis_name)
