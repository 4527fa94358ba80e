"""The graph of a whole function, with the bodies of its control flow inside it, and how each body is run again.

A body reads what does not change between its runs straight from the graph around it. So a kernel in a solver's loop
can compute a matrix that the user made before the loop.
"""

import os
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfold._compat import scan_arity
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import callee_of, rebind
from jaxfold._loop.inline import equations
from jaxfold._terms.graph import Callers, Graph, Operation, Scope, Wire
from jaxfold._types import Arrays

Body = Callable[..., list[jax.Array]]
_USUAL_TRIPS = 30  # Of a `while_loop`.


class PlainProgram(Graph):
    """`opened` lists the calls of JAX's own row-wise rules, which are looked into unless they are `kept`."""

    def __init__(self, closed: ClosedJaxpr, kept: Collection[Callers] = ()) -> None:
        super().__init__()
        self._kept, self.opened = kept, list[Callers]()
        jaxpr, known = (
            closed.jaxpr,
            (None if isinstance(value, jax.Array | jax.Ref) else value for value in closed.consts),
        )
        # It holds none of the caller's arrays, which are its inputs. A graph lives until garbage is collected.
        self.root = Scope(inputs=[Wire(var.aval, constant=value) for var, value in zip(jaxpr.constvars, known)])
        self.root.outputs = self.trace_open(jaxpr, self.root.inputs, [], self.root)

    def apply(self, eqn: JaxprEqn, inputs: list[Wire], scope: Scope, callers: Callers) -> Sequence[Wire]:
        if (call := (*callers, eqn)) not in self._kept and _is_own_row_rule(eqn):
            self.opened.append(call)
            return self.trace(callee_of(eqn), inputs, scope, call)
        count = len(scope.nodes)
        outputs = super().apply(eqn, inputs, scope, callers)
        if len(scope.nodes) == count or (node := scope.nodes[-1]).eqn is not eqn:
            return outputs
        for closed, shared in _bodies(node):
            body = Scope(node, inputs=list(map(Wire, closed.in_avals[len(shared) :])))
            body.outputs = self.trace(closed, [*shared, *body.inputs], body, (*callers, eqn))
            node.bodies.append(body)
        return node.bodies[0].outputs if is_checkpoint(node) else outputs


def _is_own_row_rule(eqn: JaxprEqn) -> bool:
    """Whether it is a function of JAX's that reduces rows and has a `custom_jvp`, as `softmax` may.

    Such a rule is the function's true derivative, written to store less. A user's may be anything.
    """
    if eqn.primitive.name != "custom_jvp_call":
        return False
    callee = callee_of(eqn).jaxpr
    places = (info.func_src_info or "" for info in (callee.debug_info, eqn.params["jvp_jaxpr_fun"].debug_info))
    files = {place.partition(" at ")[2].rpartition(":")[0] for place in places}
    if len(files) > 1 or not files.pop().startswith(os.path.dirname(jax.__file__) + os.sep):
        return False
    # Others, such as series and matrix functions, have rules because their code is no good to differentiate.
    largest, inside = max(aval_of(atom).size for atom in eqn.invars), list(equations(callee))
    stays_small = all(getattr(var.aval, "size", 0) <= largest for own in inside for var in own.outvars)
    return stays_small and {"reduce_max", "exp", "reduce_sum"} <= {own.primitive.name for own in inside}


def is_checkpoint(node: Operation) -> bool:
    """Its body runs once, so the graph outside reads the body's own arrays, and it returns whichever are needed."""
    return node.name in ("remat2", "checkpoint") and not node.params["differentiated"]


def is_control(node: Operation) -> bool:
    return bool(node.bodies)


def nodes_in(scope: Scope) -> Iterator[Operation]:
    """At any depth, in the order of the program."""
    for node in scope.nodes:
        yield node
        yield from (inner for body in node.bodies for inner in nodes_in(body))


def scopes_around(scope: Scope) -> list[Scope]:
    """Outermost first, and itself last."""
    return [*(scopes_around(scope.owner.scope) if scope.owner else ()), scope]


def trips(scope: Scope) -> int:
    """How often it runs."""
    if (owner := scope.owner) is None:
        return 1
    return trips(owner.scope) * (_USUAL_TRIPS if owner.name == "while" else owner.params.get("length", 1))


def _bodies(node: Operation) -> list[tuple[ClosedJaxpr, Sequence[Wire]]]:
    """Each with its first inputs, which are the same in all its runs."""
    params, inputs = node.params, node.inputs
    match node.name:
        case "scan" if isinstance(params["length"], int):
            return [(params["jaxpr"], inputs[: scan_arity(params)[0]])]
        # `vmap` leaves a predicate for each row, which `lax.while_loop` does not take.
        case "while" if not params["cond_jaxpr"].out_avals[0].shape:
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            return [(params["cond_jaxpr"], inputs[:first]), (params["body_jaxpr"], inputs[first:second])]
        case "cond" if params.get("branches_platforms") is None:
            return [(branch, inputs[1:]) for branch in params["branches"]]
        case "jit" | "shard_map":
            return [(callee_of(node.eqn), ())]
    return [(callee_of(node.eqn), inputs)] if is_checkpoint(node) else []


def own_inputs(node: Operation) -> Sequence[Wire]:
    """The inputs that `control` takes. The bodies read the others."""
    if node.name == "cond":
        return node.inputs[:1]
    return node.inputs[len(node.inputs) - len(node.bodies[0].inputs) :]


def control(node: Operation, bodies: Sequence[Body], inputs: Arrays) -> list[jax.Array]:
    """The same control flow around new bodies."""
    params, body = node.params, bodies[-1]
    match node.name:
        case "scan":
            count = scan_arity(params)[1]

            def step(carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
                results = body(*carry, *xs)
                return results[:count], results[count:]

            options = params["length"], params["reverse"], params["unroll"]
            return jax.tree.leaves(lax.scan(step, list(inputs[:count]), inputs[count:], *options))
        case "while":
            return lax.while_loop(lambda carry: bodies[0](*carry)[0], lambda carry: body(*carry), list(inputs))
        case "cond":
            return lax.switch(inputs[0], bodies)
        case "jit":
            return rebind(node.eqn, inputs, jaxpr=jax.make_jaxpr(body)(*map(aval_of, node.eqn.invars)))
        case "shard_map":
            specs = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
            mapped = jax.shard_map(lambda *given: tuple(body(*given)), axis_names=params["newly_manual_axes"], **specs)
            return list(mapped(*map(jnp.asarray, inputs)))
    return jax.checkpoint(body, prevent_cse=any(jax.tree.leaves(params["prevent_cse"])), policy=params["policy"])()
