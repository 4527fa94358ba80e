"""Small rewrites of traced loops that keep their outputs."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._jaxpr.dependencies import fixed_point
from jaxfold._loop.dims import COUNT, Dims, index_dtype, row_at, take, view_dimensions
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.spec import Function, L, Loop, Part, keep_state
from jaxfold._types import Arrays, Shaped


def like(loop: Loop, **fields: object) -> Loop:
    """A new loop with the name and settings of `loop`, and its grid and operands unless `fields` gives others."""
    names = "grid", "operands", "implementation", "name", "derivative", "tuning", "recomputed"
    kept = {name: getattr(loop, name) for name in names}
    return Loop(length=0, **kept).replace(**fields)


def without_leave(loop: L) -> L:
    """The loop whose finals are its final state, with the grid axes leading."""
    return loop.replace(leave=keep_state, final_dims=None).traced()


def leave_of(loop: Loop, state: Arrays) -> Loop:
    """The loop of no steps that turns the finals of `without_leave(loop)` into those of `loop`."""
    leaving, saved = like(loop).with_operands(Operand(leaf, loop.grid_dims) for leaf in state)
    return leaving.replace(leave=lambda views, _: loop.leave(views, views[saved]), final_dims=loop.final_dims).traced()


def with_reader(loop: L, operands: Iterable[Operand]) -> tuple[L, Function]:
    """Appends operands, and gives the function that returns their views."""
    loop, handles = loop.with_operands(operands)
    return loop, lambda views: views[handles]


def resumed(loop: L, state: Iterable[Operand]) -> L:
    """The loop that starts from a stored state."""
    loop, saved = with_reader(loop, state)
    return loop.replace(enter=saved)


def shifted(loop: L, axis: int, offset: jax.Array) -> L:
    """The loop whose counters along `axis` start from `offset`."""
    return loop.with_operand_values(
        o.array + offset.astype(o.value.dtype) if o.dims[axis] == COUNT else o.value for o in loop.operands
    )


def panel_of(loop: L, axis: int, start: jax.Array, points: int) -> L:
    """The loop of so many `points` along an axis, from `start` on. The loop's own bounds do not move."""

    def part(operand: Operand) -> Shaped:
        dim = operand.dims[axis]
        return operand.value if dim in (None, COUNT) else lax.dynamic_slice_in_dim(operand.array, start, points, dim)

    *grid, length = (points if number == axis else extent for number, extent in enumerate(loop.extents))
    smaller = loop.replace(grid=tuple(grid), length=length)
    return shifted(smaller.with_operand_values(map(part, loop.operands)), axis, start)


def by_panels(loop: L, axis: int, points: int, run: Callable[[L], Arrays], repeat: Callable[..., Arrays]) -> Arrays:
    """`run(loop)`, so many points at a time. The last panel overlaps the one before it, and writes the same again."""
    extent = loop.grid[axis]

    def fill(number: jax.Array, outputs: Arrays) -> Arrays:
        start = jnp.minimum(number.astype(index_dtype(extent + points)) * points, extent - points)
        return [
            own if (dim := dims[axis]) is None else lax.dynamic_update_slice_in_dim(whole, own, start, dim)
            for whole, own, dims in zip(outputs, run(panel_of(loop, axis, start, points)), loop.out_dims)
        ]

    return repeat(-(-extent // points), fill, [jnp.zeros(aval.shape, aval.dtype) for aval in loop.out_avals])


def without_printing(loop: Loop) -> Loop:
    """Drops the equations without results, such as `jax.debug.print`, for a loop that must not repeat them."""

    def quiet(part: Part) -> Part:
        return part.rebuilt(part.jaxpr.invars, part.jaxpr.outvars, [eqn for eqn in part.jaxpr.eqns if eqn.outvars])

    return loop.replace(**{name: quiet(part) for name, part in loop.functions() if part.jaxpr.effects})


def any_step(loop: Loop) -> Loop:
    """The loop whose one final tells whether any step of `loop` runs."""
    return loop.without_combine().replace(
        enter=lambda views: [jnp.zeros((), bool)],
        identity=lambda views: [jnp.zeros((), bool)],
        step=lambda views, state: [jnp.ones((), bool)],
        combine=lambda views, first, second: [first[0] | second[0]],
        leave=keep_state,
        final_dims=None,
        stacked_dims=None,
        covers=False,
    )


def with_guard(loop: L, condition: Callable[[Views], jax.Array]) -> L:
    """Also skips the steps at which `condition(views)` is false."""
    return loop.replace(guard=lambda views: [condition(views) & (loop.guard(views)[0] if loop.guard else True)])


def with_grid_axis(loop: L, extent: int) -> L:
    """Appends a grid axis that no operand or output has yet."""

    def extend(dims: Dims) -> Dims:
        return (*dims[:-1], None, dims[-1])

    return loop.replace(
        grid=(*loop.grid, extent),
        operands=tuple(operand.along(extend(operand.dims)) for operand in loop.operands),
        final_dims=tuple(map(extend, loop.final_dims or ())),
        stacked_dims=tuple(map(extend, loop.stacked_dims or ())),
    )


def reindexed(loop: L, axis: int, locate: Callable[..., jax.Array], *extra: Operand) -> L:
    """Reads the operands along `axis` at `locate(*views of extra)`, not at the point's own index. Outputs stay."""
    whole = tuple(o.along((*o.dims[:axis], None, *o.dims[axis + 1 :])) for o in loop.operands)
    wider, given = loop.replace(operands=whole).with_operands(extra)

    def view_dim(number: int) -> int | None:
        dim = loop.operands[number].dims[axis]
        return dim if dim in (None, COUNT) else view_dimensions(whole[number].value.ndim, whole[number].dims).index(dim)

    def moved(part: Part) -> Function:
        def function(views: Views, *states: Arrays) -> list[jax.Array]:
            index = locate(*views[given])
            return part({n: take(views[n], (view_dim(n),), [index]) for n in set(part.uses)}, *states)

        return function

    changed = {name: moved(part) for name, part in loop.functions() if axis in loop.axes_of(part)}
    return wider.replace(**changed).traced()


def without_dead_state(loop: L) -> L:
    """Drops the state leaves that no output needs. The result may no longer be differentiated."""
    avals = loop.state_avals
    count, stacked = len(avals), len(loop.out_views) - loop.final_count
    if loop.effects:
        return loop
    read = loop.part("share").reads([True] * count)[count:] if loop.share else [False] * count

    def reads(live: list[bool]) -> list[bool]:
        found = loop.part("leave").reads([True] * loop.final_count) + loop.part("step").reads(live + [True] * stacked)
        found += loop.part("until").reads([True]) if loop.until else []
        found += loop.part("combine").reads(live) if loop.combine else []
        found += loop.part("share").reads([a and not b for a, b in zip(live, read)]) if loop.share else []
        return [any(found[leaf::count]) for leaf in range(count)]

    live = fixed_point(reads, [False] * count)
    if all(live):
        return loop

    def narrowed(name: str, part: Part) -> Function:
        def function(views: Views, *states: Arrays) -> list[jax.Array]:
            whole = [
                [next(leaves) if keep else jnp.zeros(aval.shape, aval.dtype) for aval, keep in zip(avals, live)]
                for leaves in map(iter, states)
            ]
            results = part(views, *whole)
            if name == "share":  # A leaf that was read must stay so, or it would count as the sum of its shares.
                results = [total if is_read else share for share, total, is_read in zip(results, whole[1], read)]
            kept = [True] * len(results) if name in ("until", "leave") else live + [True] * stacked
            return [result for result, keep in zip(results, kept) if keep]

        return function

    stateful = {name: part for name, part in loop.functions() if name not in ("bounds", "guard", "key")}
    return loop.replace(**{name: narrowed(name, part) for name, part in stateful.items()}).traced()


def search(
    loop: Loop, ascending: jax.Array, queries: jax.Array, *, side: str = "left", count: int | None = None
) -> jax.Array:
    """`jnp.searchsorted` of two 1-D arrays, on behalf of `loop`. No input gives more than `len(ascending)`.

    With `count`, `queries` is the first of so many consecutive integers.
    """
    size, grid = len(ascending), queries.shape if count is None else (count,)
    dtype, query = index_dtype(2 * size), Operand(queries, (0 if count is None else COUNT, None))

    def step(views: Views, state: Arrays) -> list[jax.Array]:
        found, stride = state
        probe = row_at(ascending, jnp.minimum(found + stride, size) - 1)
        before = probe < views[query.handle] if side == "left" else probe <= views[query.handle]
        return [jnp.where(before & (found + stride <= size), found + stride, found), stride >> 1]

    if size == 0:
        return jnp.zeros(grid, dtype)
    return like(
        loop,
        grid=grid,
        length=size.bit_length(),
        operands=(query,),
        enter=lambda views: [jnp.zeros((), dtype), jnp.asarray(1 << (size.bit_length() - 1), dtype)],
        step=step,
        leave=lambda views, state: state[:1],
        recomputed=(),
        name="search",
    ).bind()[0]
