"""Everything that differs between the supported JAX versions."""

from collections.abc import Callable, Sequence

import jax
from jax._src.checkify import check_p, error_checks  # The one table of rules that JAX does not export.
from jax.experimental.checkify import Error
from jax.extend.core import JaxprEqn, Primitive

from jaxfold._types import Params

Pruned = tuple[list[bool], JaxprEqn | None]  # The inputs that are still used, and what is left of the equation.


def register_checkify_rule(primitive: Primitive, rule: Callable[..., tuple[Sequence[Error], object]]) -> None:
    """`rule(kinds, *values, **params)` returns its own errors, in order, and the outputs."""

    def adapted(*arguments: object, **params: object) -> tuple[object, object]:
        # jax 0.11 puts a context first, which gives each error codes of its own.
        context = () if isinstance(arguments[0], Error) else arguments[:1]
        error, kinds, *values = arguments[len(context) :]
        found, outputs = rule(kinds, *values, **params)
        for leaves, tree in map(jax.tree.flatten, found):
            error, _ = error_checks[check_p](*context, error, kinds, *leaves, err_tree=tree, debug=False)
        return error, outputs

    error_checks[primitive] = adapted


def dce_rule(rule: Callable[[Sequence[bool], JaxprEqn], Pruned]) -> Callable[..., Pruned]:
    """Adapts `rule(used_outputs, eqn)`; jax 0.12 passes the live inputs between the two."""
    return lambda used_outputs, *rest: rule(used_outputs, rest[-1])


def scan_arity(params: Params) -> tuple[int, int]:
    """The numbers of constants and of carries of a `scan` equation."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def gamma_can_be_traced(params: Params) -> bool:
    """Whether the eager rule of `random_gamma` is its sampler. In a JAX where it takes a sharding, it is not."""
    return "out_sharding" not in params


def has_compute_type(eqn: JaxprEqn) -> bool:
    """Whether it is to run somewhere else, as on the host. Later versions say that by a call of its own."""
    return getattr(eqn.ctx, "compute_type", None) is not None
