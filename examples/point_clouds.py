"""Optimal transport and nearest neighbours between two point clouds, without the matrix of distances. Saves a plot."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.collections
import matplotlib.figure
import numpy as np

import jaxfold as jf


def cost(p, q):
    return ((p - q) ** 2).sum(-1)


def soft_minimum(points, others, potential, blur):
    """For each of `points`, a smooth minimum of `cost - potential` over `others`."""

    def at(p):
        logit = lambda other: (other[1] - cost(p, other[0])) / blur
        scale = lambda total: blur * (np.log(len(others)) - total)
        return jf.reduce(jf.reducers.logsumexp, (others, potential), prologue=logit, epilogue=scale)

    return jax.vmap(at)(points)


def plain_soft_minimum(points, others, potential, blur):
    return blur * (np.log(len(others)) - jax.nn.logsumexp((potential - cost(points[:, None], others)) / blur, 1))


def transport(sources, targets, soft_minimum=soft_minimum, blur=0.01, rounds=100):
    """Where entropic optimal transport sends each source, by Sinkhorn's iteration."""

    def improve(_, potential):
        return soft_minimum(targets, sources, soft_minimum(sources, targets, potential, blur), blur)

    potential = jax.lax.fori_loop(0, rounds, improve, jnp.zeros(len(targets)))
    return sources - jax.grad(lambda points: soft_minimum(points, targets, potential, blur).sum())(sources) / 2


def neighbours(points, others, k):
    """The positions in `others` of the `k` nearest to each point, nearest first."""
    nearest = lambda p: jf.reduce(jf.reducers.top_k(k), others, prologue=lambda q: -cost(p, q)).indices
    return jax.vmap(nearest)(points)


def plain_neighbours(points, others, k):
    return jax.lax.top_k(-cost(points[:, None], others), k)[1]


def random_clouds(count):
    """A blob, and a ring around it."""
    random = np.random.default_rng(0)
    angles = random.uniform(0, 2 * np.pi, count)
    ring = np.stack([np.cos(angles), np.sin(angles)], 1) + random.normal(0, 0.05, (count, 2))
    return random.normal(0.1, 0.25, (count, 2)).astype(np.float32), ring.astype(np.float32)


def plot(path, sources, targets, ends):
    """One panel for each entry of `ends`, with lines from some sources to their ends, [sources, lines, 2]."""
    figure = matplotlib.figure.Figure((5 * len(ends), 5), layout="constrained")
    for axes, (title, end) in zip(figure.subplots(1, len(ends)), ends.items()):
        for cloud in (sources, targets):
            axes.scatter(*cloud.T, s=2)
        lines = [(start, stop) for start, stops in zip(sources[:100], np.asarray(end)) for stop in stops]
        axes.add_collection(matplotlib.collections.LineCollection(lines, colors="black", linewidths=0.4))
        axes.set(title=title, aspect="equal")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=3000)
    parser.add_argument("--output", default="point_clouds.png")
    options = parser.parse_args()
    sources, targets = random_clouds(options.points)
    moved, nearest = jax.jit(transport)(sources, targets), targets[neighbours(sources, targets, 3)]
    plot(options.output, sources, targets, {"Optimal transport": moved[:, None], "Three nearest neighbours": nearest})
    print("saved", options.output)
