"""Rows whose steps do small linear algebra."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import jaxfold as jf
from benchmarks.case import Case, normal, row


@row((4096, 500), (4001, 503), jax=5, gpu_scale=32)
def kalman_solve(filters, steps):
    """Kalman filters of a position and a velocity in the plane. Each sensor's noise gives it its own covariance."""
    move, observe = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def by_hand(matrix, right):
        (a, b), (c, d) = matrix
        return jnp.stack([d * right[0] - b * right[1], a * right[1] - c * right[0]]) / (a * d - b * c)

    def run(scan, product, solve=jnp.linalg.solve):
        def follow(track, noise):
            def step(state, seen):
                mean = product(move, state[0][:, None])[:, 0]
                spread = product(product(move, state[1]), move.T) + 0.01 * jnp.eye(4)
                cross = product(observe, spread)
                gain = solve(product(cross, observe.T) + noise * jnp.eye(2), cross).T
                mean = mean + product(gain, seen[:, None] - product(observe, mean[:, None]))[:, 0]
                return (mean, spread - product(gain, cross)), mean

            return scan(step, (jnp.zeros(4), jnp.eye(4)), track)[1]

        return jax.vmap(follow)

    exact = functools.partial(jnp.matmul, precision="highest")
    summed = lambda a, b: (a[:, :, None] * b).sum(1)
    plain = [run(lax.scan, exact), run(lax.scan, exact, by_hand), run(lax.scan, summed, by_hand)]
    ours = run(functools.partial(jf.scan, implementation="kernel"), exact)
    arguments = normal(filters, steps, 2), 0.25 + normal(filters) ** 2
    return Case(arguments, ours, plain, flops=500 * filters * steps)
