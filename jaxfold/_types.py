"""Names for types that all layers use. The two that can hold anything are defined here, and nowhere else."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import jax
import numpy as np

Tree: TypeAlias = Any  # A user's pytree.
Params: TypeAlias = Mapping[str, Any]  # The parameters of an equation, which each primitive defines for itself.

Arrays: TypeAlias = Sequence[jax.Array]
DType: TypeAlias = np.dtype[np.generic]
Implementation: TypeAlias = Literal["kernel", "xla"] | None
Shape: TypeAlias = tuple[int, ...]


class Shaped(Protocol):
    """An array, or its type."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def ndim(self) -> int: ...

    @property
    def size(self) -> int: ...
