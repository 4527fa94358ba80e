"""Rows for sequential folds that end early, or that only add to places of their state."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxfold as jf
from benchmarks.case import Case, normal, row

KERNEL = dict(implementation="kernel")


@row((40_000,), (40_009,), jax=2, gpu_scale=256)
def early_exit(count):
    """Newton's square root, each number for as many steps as it needs."""
    step = lambda x, a: (x + a / x) / 2
    is_done = lambda x, a: abs(x * x - a) <= 1e-6 * a

    def by_until(a):
        return jf.fold(lambda x, _: step(x, a), a, length=10**9, until=lambda x: is_done(x, a), **KERNEL)

    def by_while(a):
        return lax.while_loop(lambda x: ~is_done(x, a).all(), lambda x: step(x, a), a)

    return Case((jnp.exp(2 * normal(count)),), jax.vmap(by_until), [jax.vmap(by_while), by_while])


@row((10_000, 256), (10_007, 251), jax=5, gpu_scale=2)
def pair_histogram(count, bins):
    """How many pairs of points in space lie at each distance."""

    def add_row(points, counts, point):
        distances = jnp.sqrt(((points - point) ** 2).sum(-1))
        return counts.at[(distances * (bins / 8)).astype(jnp.int32)].add(1, mode="drop")

    def ours(points):
        return jf.fold(lambda counts, point: add_row(points, counts, point), jnp.zeros(bins, int), points, **KERNEL)

    def by_rows(points):
        return lax.scan(lambda counts, point: (add_row(points, counts, point), None), jnp.zeros(bins, int), points)[0]

    def at_once(points):
        return add_row(points, jnp.zeros(bins, int), points[:, None])

    return Case((normal(count, 3),), ours, [by_rows, at_once][: 1 + (count < 2**14)])


@row((1_000_000, 64), (1_000_003, 67), jax=1.5)
def deposit(count, cells):
    """Cloud in cell: each particle spreads its mass over the 8 corners of its cell in a periodic grid."""
    corners = np.array(list(itertools.product((0, 1), repeat=3)), np.int32)

    def add(density, position, mass, corners=corners):
        """For one particle or for many."""
        low = jnp.floor(position)[..., None, :]
        rest = position[..., None, :] - low
        at = (low.astype(jnp.int32) + corners) % cells
        weights = jnp.where(corners, rest, 1 - rest).prod(-1) * mass[..., None]
        return density.at[at[..., 0], at[..., 1], at[..., 2]].add(weights)

    empty = lambda: jnp.zeros((cells,) * 3)

    def ours(*particles):
        return jf.fold(lambda density, particle: add(density, *particle), empty(), particles, **KERNEL)

    def by_corners(*particles):
        density = empty()
        for corner in corners:
            density = add(density, *particles, corner[None])
        return density

    positions = cells * jax.scipy.special.ndtr(normal(count, 3))
    return Case((positions, abs(normal(count))), ours, [lambda *particles: add(empty(), *particles), by_corners])
