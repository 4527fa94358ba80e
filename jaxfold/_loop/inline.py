"""Brings the functions of a loop to a flat form: no calls, and every counted loop a nested `Loop`."""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from jaxfold._compat import scan_arity
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import CALLS, CUSTOM_RULES, at_line_of, callee_of, rebind
from jaxfold._jaxpr.interpreter import replay
from jaxfold._loop.decompositions import decomposition
from jaxfold._loop.decompositions.bitcasts import of_bitcast
from jaxfold._loop.decompositions.randomness import of_random
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.spec import Function, L, Loop, Part, fold_p, scatter_p, wide
from jaxfold._types import Arrays, Params

_NO_OPERATION = {"stop_gradient", "copy", "name", "optimization_barrier", "stage", "device_put", "jaxfold_anywhere"}
_RUNNING: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "cumsum": lax.add,
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}
_WORTH_A_BRANCH = {"while", "scan", "dot_general", fold_p.name, scatter_p.name}

Bind = Callable[[JaxprEqn, Arrays], list[jax.Array]]

# Primitives that stand for a function of loops, with that function. It takes the inputs and the parameters.
EXPANSIONS: dict[Primitive, Callable[..., Arrays]] = {}


def flatten(
    loop: L, *, primal: bool = False, nested: Callable[[Loop], Loop] | None = None, bind: Bind | None = None
) -> L:
    """Flattens a traced loop. `nested` replaces this function for the loops inside it, and `bind` replaces `rebind`.

    With `primal` the result may no longer be differentiated: custom rules are gone and cheap branches are selects.
    """
    inliner = _Inliner(loop, primal, nested or functools.partial(flatten, primal=primal, bind=bind), bind or rebind)

    def flat(part: Part) -> Function:
        return lambda views, *states: inliner.call(part.jaxpr, *part.arguments(views, *states))

    return loop.replace(**{name: flat(part) for name, part in loop.functions()}).traced()


def expansion(eqn: JaxprEqn) -> ClosedJaxpr:
    """What an equation of one of the `EXPANSIONS` stands for."""
    return jax.make_jaxpr(functools.partial(EXPANSIONS[eqn.primitive], **eqn.params))(*map(aval_of, eqn.invars))


def unshared(eqn: JaxprEqn) -> JaxprEqn:
    """The same equation. If it is a loop, it takes one input for each operand."""
    if eqn.primitive not in (fold_p, scatter_p) or len(eqn.invars) == len((loop := eqn.params["loop"]).operands):
        return eqn
    return eqn.replace(invars=loop.per_operand(eqn.invars), params={"loop": loop.unshared()})


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation of `jaxpr`, at any depth."""
    return (inner for eqn in jaxpr.eqns for inner in within(eqn))


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn`, and every equation inside it."""
    yield eqn
    loop = eqn.params.get("loop")
    bodies = [part.jaxpr for _, part in loop.functions()] if isinstance(loop, Loop) else jaxprs_in_params(eqn.params)
    for body in bodies:
        yield from equations(body)


def has_backward_rule(eqns: Iterable[JaxprEqn]) -> bool:
    """Whether there is a `custom_vjp` inside. Its rule need not be linear, so no cotangent may be summed or split."""
    return any(inner.primitive.name == "custom_vjp_call" for eqn in eqns for inner in within(eqn))


def loop_equations(loop: Loop) -> Iterator[JaxprEqn]:
    """Every equation of all the functions of a traced loop, at any depth."""
    return (eqn for _, part in loop.functions() for eqn in equations(part.jaxpr))


class _Inliner:
    def __init__(self, loop: Loop, primal: bool, nested: Callable[[Loop], Loop], bind: Bind) -> None:
        self.implementation, self.primal, self.nested, self.bind = loop.implementation, primal, nested, bind

    def call(self, callee: Jaxpr | ClosedJaxpr, *arguments: jax.Array) -> list[jax.Array]:
        def apply(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
            with at_line_of(eqn):
                return self.apply(eqn, inputs)

        if isinstance(callee, ClosedJaxpr):
            return replay(callee.jaxpr, callee.consts, arguments, apply)
        return replay(callee, (), arguments, apply)

    def apply(self, eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        name, params = eqn.primitive.name, eqn.params
        if name in CALLS or (self.primal and name in CUSTOM_RULES):
            return self.call(callee_of(eqn), *inputs)
        if self.primal and name in _NO_OPERATION:
            return inputs
        if eqn.primitive in (fold_p, scatter_p):
            return self.loop(params["loop"].with_values([jnp.asarray(value) for value in inputs]))
        if eqn.primitive in EXPANSIONS:
            return self.call(expansion(eqn), *inputs)
        if simpler := of_random(eqn, self.primal) or of_bitcast(eqn) or (self.primal and decomposition(eqn)):
            return self.call(jax.make_jaxpr(simpler)(*map(aval_of, eqn.invars)), *inputs)
        if name == "scan":
            return self.scan([jnp.asarray(value) for value in inputs], params)
        if name in _RUNNING and inputs[0].size:
            return self.running(_RUNNING[name], inputs[0], params["axis"], params["reverse"])
        if name == "while":
            return self.while_(inputs, params)
        if name == "cond" and params.get("branches_platforms") is None:
            return self.cond(eqn, inputs[0], inputs[1:])
        return self.bind(eqn, inputs)

    def loop(self, loop: Loop) -> list[jax.Array]:
        return self.nested(loop.replace(implementation=self.implementation or loop.implementation).traced()).bind()

    def scan(self, inputs: list[jax.Array], params: Params) -> list[jax.Array]:
        constants, carries = scan_arity(params)
        walked = constants + carries
        loop = Loop(grid=(), length=params["length"], operands=(), reverse=params["reverse"])
        loop, shared = loop.with_operands(map(loop.shared, inputs[:constants]))
        loop, init = loop.with_operands(map(loop.shared, inputs[constants:walked]))
        loop, xs = loop.with_operands(Operand(value, (0,)) for value in inputs[walked:])
        step = lambda views, state: self.call(params["jaxpr"], *views[shared], *state, *views[xs])
        return self.loop(loop.replace(enter=lambda views: views[init], step=step))

    def running(self, combine: Callable[..., jax.Array], array: jax.Array, axis: int, reverse: bool) -> list[jax.Array]:
        dtype, element = wide(array.dtype), Operand(jnp.asarray(array), (axis,))

        def step(views: Views, state: Arrays) -> list[jax.Array]:
            latest = views[element.handle].astype(dtype)
            total = lax.select(state[1], combine(state[0], latest), latest)
            return [total, jnp.ones((), bool), total.astype(array.dtype)]

        loop = Loop(
            grid=(),
            length=array.shape[axis],
            operands=(element,),
            enter=lambda views: [jnp.zeros(element.view.shape, dtype), jnp.zeros((), bool)],
            step=step,
            leave=lambda views, state: [],
            stacked_dims=((axis,),),
            reverse=reverse,
        )
        return self.loop(loop)

    def while_(self, inputs: list[jax.Array], params: Params) -> list[jax.Array]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def goes_on(carry: list[jax.Array]) -> jax.Array:
            return self.call(params["cond_jaxpr"], *inputs[:first], *carry)[0]

        def body(carry: list[jax.Array]) -> list[jax.Array]:
            # `vmap` leaves a predicate with one entry for each row, and finished rows must stay as they are.
            following = self.call(params["body_jaxpr"], *inputs[first:second], *carry)
            if params["cond_jaxpr"].out_avals[0].ndim == 0:
                return following
            active = goes_on(carry)
            masks = [lax.broadcast_in_dim(active, leaf.shape, range(active.ndim)) for leaf in carry]
            return [lax.select(*choice) for choice in zip(masks, following, carry)]

        return lax.while_loop(lambda carry: goes_on(carry).any(), body, inputs[second:])

    def cond(self, eqn: JaxprEqn, index: jax.Array, inputs: list[jax.Array]) -> list[jax.Array]:
        branches = eqn.params["branches"]
        names = {inner.primitive.name for branch in branches for inner in equations(branch.jaxpr)}
        # Running both branches is sound without effects, loops or derivatives: a select lets no NaN through.
        if self.primal and not eqn.effects and not names & _WORTH_A_BRANCH:
            results = [self.call(branch, *inputs) for branch in branches]
            return [lax.select_n(index, *cases) for cases in zip(*results)]
        return lax.switch(index, [functools.partial(self.call, branch, *inputs) for branch in branches])
