"""`top_k` with long lists, and after a wide dot. These rows time the default implementation."""

import functools

import jax

import jaxfold as jf
from benchmarks.case import Case, normal, row


def top_k(rows, length, k):
    ours = lambda x: tuple(jf.reduce(jf.reducers.top_k(k), x, axis=1))
    return Case((normal(rows, length),), ours, [functools.partial(jax.lax.top_k, k=k)])


for _k, _odd_k in (64, 61), (256, 259), (2048, 2039):
    row((8, 32768, _k), (7, 32771, _odd_k), name=f"top_{_k}", jax=0.9)(top_k)


@row((1024, 8192, 256, 20), (999, 8191, 250, 21), jax=0.9)
def top_dots(queries, keys, width, k):
    """Rounding may order near ties differently, so only the values are compared."""

    def ours(x, y):
        return jax.vmap(lambda p: jf.reduce(jf.reducers.top_k(k), y, prologue=lambda q: p @ q).values)(x)

    plain = lambda x, y: jax.lax.top_k(x @ y.T, k)[0]
    return Case((normal(queries, width), normal(keys, width)), ours, [plain], flops=2 * queries * keys * width)
