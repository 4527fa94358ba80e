"""The rules of the primitives `jaxfold_fold` and `jaxfold_scatter`. Importing this package registers them."""

from jaxfold._primitives import checks, lowering, rules

__all__ = ["checks", "lowering", "rules"]
