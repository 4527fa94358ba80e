"""Derivatives, as rewrites from loops to loops. Importing this package registers their rules."""

from jaxfold._derivatives import jvp

__all__ = ["jvp"]
