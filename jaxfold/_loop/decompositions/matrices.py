"""Small factorisations and triangular systems. All matrices of a batch take the same steps, so they fill vectors."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.spec import wide
from jaxfold._types import Arrays

State = TypeVar("State")

_UNROLLED = 4  # So many rows are straight-line code.
_ROWS, _COLUMNS = -2, -1


def _in_turn(count: int, step: Callable[[jax.Array, State], State], state: State) -> State:
    if count > _UNROLLED:
        return lax.scan(lambda state, k: (step(k, state), None), state, lax.iota("int32", count))[0]
    return functools.reduce(lambda state, k: step(jnp.int32(k), state), range(count), state)


def _part(x: jax.Array, start: jax.Array, axis: int, size: int = 1) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis % x.ndim, allow_negative_indices=False)


def _positions(x: jax.Array, axis: int) -> jax.Array:
    """The index along `axis`, which broadcasts against `x`."""
    shape = [size if dim == axis % x.ndim else 1 for dim, size in enumerate(x.shape)]
    return lax.broadcasted_iota("int32", shape, axis % x.ndim)


def _padded(x: jax.Array, rows: int, columns: int) -> jax.Array:
    widths = [(0, 0, 0)] * (x.ndim - 2) + [(0, rows, 0), (0, columns, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths) if rows or columns else x


def triangular_solve(
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Arrays:
    """Brings the system to the form `lower @ x = b`."""
    a, x = (a.conj() if conjugate_a else a).astype(wide(a.dtype)), b.astype(wide(b.dtype))
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    x = x if left_side else x.mT
    solve = functools.partial(_by_blocks if a.shape[-1] > _UNROLLED else _by_rows, unit_diagonal=unit_diagonal)
    x = solve(a, x) if lower else jnp.flip(solve(jnp.flip(a, (_ROWS, _COLUMNS)), jnp.flip(x, _ROWS)), _ROWS)
    return [(x if left_side else x.mT).astype(b.dtype)]


def _by_rows(a: jax.Array, b: jax.Array, unit_diagonal: bool) -> jax.Array:
    solved: list[jax.Array] = []
    for i in range(a.shape[-1]):
        row = b[..., i : i + 1, :]
        for j, known in enumerate(solved):
            row = row + -a[..., i : i + 1, j : j + 1] * known  # A sum is fused with its product, a difference is not.
        solved.append(row if unit_diagonal else row / a[..., i : i + 1, i : i + 1])
    return jnp.concatenate(solved, _ROWS)


def _by_blocks(a: jax.Array, b: jax.Array, unit_diagonal: bool) -> jax.Array:
    """A matrix product takes the known rows out of each block of equations, which leaves a small system.

    The block's part of `a` is in the state, and has no dimension for the columns of `x`. So those are not peeled, and
    each row of `x` stays contiguous, which makes the product about seven times as fast.
    """
    size = a.shape[-1]
    spare = -size % _UNROLLED
    a, b = _padded(a, spare, spare), _padded(b, spare, 0)

    def step(block: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (x, equations), start = state, block * _UNROLLED
        known = jnp.matmul(jnp.where(_positions(a, _COLUMNS) < start, equations, 0), x, precision="highest")
        rest = _part(b, start, _ROWS, _UNROLLED) - known
        rows = _by_rows(_part(equations, start, _COLUMNS, _UNROLLED), rest, unit_diagonal)
        x = lax.dynamic_update_slice_in_dim(x, rows, start, x.ndim + _ROWS, allow_negative_indices=False)
        return x, _part(a, start + _UNROLLED, _ROWS, _UNROLLED)

    blocks = lax.iota("int32", a.shape[-1] // _UNROLLED)
    (x, _), _ = lax.scan(lambda state, k: (step(k, state), None), (jnp.zeros_like(b), a[..., :_UNROLLED, :]), blocks)
    return x[..., :size, :]


def _exchanged(x: jax.Array, k: jax.Array, other: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` with row `k` in place of row `other`, and the row that was there. Each lane has its own `other`."""
    is_other = _positions(x, _ROWS) == other
    return jnp.where(is_other, _part(x, k, _ROWS), x), jnp.where(is_other, x, 0).sum(_ROWS, x.dtype, keepdims=True)


def lu(a: jax.Array) -> Arrays:
    """Gaussian elimination with LAPACK's choice of pivots. A column with only zeros to choose from is left alone."""
    row, column, count = _positions(a, _ROWS), _positions(a, _COLUMNS), min(a.shape[-2:])

    def step(k: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        a, pivots = state
        options = _part(a, k, _COLUMNS)
        sizes = abs(options.real) + abs(options.imag) if jnp.iscomplexobj(a) else abs(options)
        best = jnp.expand_dims(lax.argmax(jnp.where(row < k, -1, sizes), a.ndim + _ROWS, "int32"), _ROWS)
        a, chosen = _exchanged(a, k, best)
        pivot = _part(chosen, k, _COLUMNS)
        factors = _part(a, k, _COLUMNS) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(column < k, a, jnp.where(column == k, factors, a + -factors * chosen))
        a = jnp.where(row < k, a, jnp.where(row == k, chosen, below))
        return a, jnp.where(_positions(pivots, -1) == k, best[..., 0], pivots)

    factored, pivots = _in_turn(count, step, (a.astype(wide(a.dtype)), jnp.zeros((*a.shape[:-2], count), "int32")))
    return [factored.astype(a.dtype), pivots, *permutation(pivots, permutation_size=a.shape[_ROWS])]


def permutation(pivots: jax.Array, *, permutation_size: int) -> Arrays:
    """Which row ends at each position, after row `k` is exchanged with row `pivots[k]` for each `k` in turn."""
    count = min(pivots.shape[-1], permutation_size)

    def step(turn: jax.Array, rows: jax.Array) -> jax.Array:  # Undoes the exchanges, last first.
        k = count - 1 - turn
        other = _part(pivots, k, -1)
        return jnp.where(rows == k, other, jnp.where(rows == other, k, rows))

    shape = (*pivots.shape[:-1], permutation_size)
    return [_in_turn(count, step, lax.broadcasted_iota("int32", shape, len(shape) - 1))]


def cholesky(a: jax.Array) -> Arrays:
    """Only the lower triangles count, of `a` and of the result. That is all NaN unless `a` is positive definite."""
    row, column = _positions(a, _ROWS), _positions(a, _COLUMNS)

    def step(k: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        a, failed = state
        entries = _part(a, k, _COLUMNS)
        square = _part(entries, k, _ROWS).real
        root = jnp.sqrt(square).astype(a.dtype)
        factors = jnp.where(row == k, root, entries / root)
        a = jnp.where(column < k, a, jnp.where(column == k, factors, a + -factors * factors.mT.conj()))
        return a, failed | (square <= 0)

    factor, failed = _in_turn(a.shape[-1], step, (a.astype(wide(a.dtype)), jnp.zeros((*a.shape[:-2], 1, 1), bool)))
    nan = complex(jnp.nan, jnp.nan) if jnp.iscomplexobj(a) else jnp.nan
    return [jnp.where(failed, nan, factor).astype(a.dtype)]
