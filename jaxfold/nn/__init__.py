"""Ready-made layers. Each is written on the public API alone, so it can be copied and changed."""

from jaxfold.nn._attention import dot_product_attention
from jaxfold.nn._cross_entropy import linear_cross_entropy
from jaxfold.nn._linear_attention import linear_attention
from jaxfold.nn._paged_attention import paged_attention
from jaxfold.nn._softmax import segment_softmax, softmax

__all__ = [
    "dot_product_attention",
    "linear_attention",
    "linear_cross_entropy",
    "paged_attention",
    "segment_softmax",
    "softmax",
]
