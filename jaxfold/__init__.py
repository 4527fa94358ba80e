"""Folds and scatters written in jax.numpy, compiled to fused CPU and CUDA kernels with gradients."""

from jaxfold._reducer import Reducer  # First, since the built-in reducers are written on it.

# isort: split
from jaxfold import _derivatives, _primitives, reducers  # noqa: F401 (importing the first two registers the rules)
from jaxfold._config.tuning import Tuning
from jaxfold._errors import FallbackWarning, UnsupportedError
from jaxfold._explain import explain
from jaxfold._frontend.accumulate import accumulate
from jaxfold._frontend.fold import fold, scan
from jaxfold._frontend.laws import check_reducer
from jaxfold._frontend.reduce import reduce, segment_reduce
from jaxfold._frontend.scatter import scatter
from jaxfold._fuse.fuse import fuse
from jaxfold._tuner.autotune import autotune

# isort: split
from jaxfold import nn  # Last, since it is written on the names above.

__all__ = [
    "FallbackWarning",
    "Reducer",
    "Tuning",
    "UnsupportedError",
    "accumulate",
    "autotune",
    "check_reducer",
    "explain",
    "fold",
    "fuse",
    "nn",
    "reduce",
    "reducers",
    "scan",
    "scatter",
    "segment_reduce",
]
