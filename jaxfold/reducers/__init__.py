"""Ready-made reducers. Each is written on the public API alone, so it can be copied and changed.

Those of one array map over the leaves of a pytree element. All that do arithmetic compute and return float32 for
16-bit floats. Their states are opaque, except that of `affine`.
"""

from jaxfold.reducers._arithmetic import affine, count, mean, moments, prod, sum
from jaxfold.reducers._order import argmax, argmin, max, min, top_k
from jaxfold.reducers._softmax import logsumexp, softmax_mean

__all__ = [
    "affine", "argmax", "argmin", "count", "logsumexp", "max", "mean", "min", "moments", "prod", "softmax_mean", "sum",
    "top_k",
]  # fmt: skip
