"""Everything that differs between the supported JAX versions."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src.checkify import error_checks  # The one table of rules that JAX does not export.
from jax.extend.core import JaxprEqn, Primitive


def register_checkify_rule(primitive: Primitive, rule: Callable[..., object]) -> None:
    error_checks[primitive] = rule


def dce_rule(rule: Callable[[Sequence[bool], JaxprEqn], Any]) -> Callable[..., Any]:
    """Adapts `rule(used_outputs, eqn)`; jax 0.12 passes the live inputs between the two."""
    return lambda used_outputs, *rest: rule(used_outputs, rest[-1])


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """The numbers of constants and of carries of a `scan` equation."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)
