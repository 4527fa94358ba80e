"""Plain JAX code as scalar formulas in named axes, and the algebra on those. `fuse` and derived shares build on it."""
