"""A `custom_jvp` or `custom_vjp` call on whole arrays, as the same call on single elements.

That is possible if the function and its rule both treat each element by itself, as `relu` does and `softmax` does not.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxfold._jaxpr.atoms import aval_of, holds_floats
from jaxfold._jaxpr.equations import CUSTOM_RULES, callee_of, rebind
from jaxfold._loop.slicing import Entangled
from jaxfold._terms.evaluation import Evaluator, Labelled
from jaxfold._terms.graph import Graph, Operation, Scope, Wire
from jaxfold._terms.indexing import Lookup, Position, can_index, element, spread, stored
from jaxfold._terms.term import Term, new_axis, subterms
from jaxfold._types import Arrays, Shape

OnArrays = Callable[..., Arrays]


class Elementwise:
    """Gives the elements of results, those of custom rules included."""

    def __init__(self, checks_rules: bool = True) -> None:
        self._checks_rules, self._calls = checks_rules, dict[Operation, OnArrays | None]()

    def __call__(self, wire: Wire, index: Position, read: Lookup, outer: Collection[Term] = ()) -> Term:
        if (node := wire.node) is None or node.name not in CUSTOM_RULES:
            return element(wire, index, read, outer)
        args = [read(each, spread(each, index)) for each in node.inputs]
        return Term("rule", args, (self._call(node), node.outputs.index(wire), node.name), wire.dtype)

    def _call(self, node: Operation) -> OnArrays:
        if node not in self._calls:
            self._calls[node] = None
            self._calls[node] = _with_rule(node, self._checks_rules)
        if (call := self._calls[node]) is None:
            raise Entangled
        return call

    def can_take(self, node: Operation) -> bool:
        """Whether it gives the elements of this node's results."""
        try:
            return can_index(node) and (node.name not in CUSTOM_RULES or bool(self._call(node)))
        except Entangled:
            return False

    def everywhere(self) -> Lookup:
        """Looks through all that it can."""

        @functools.cache
        def at(wire: Wire, index: Position) -> Term:
            return self(wire, index, at) if wire.node and can_index(wire.node) else stored(wire, index)

        return at


def _traced_at(node: Operation, scope: Scope, trace: Callable[[], ClosedJaxpr]) -> ClosedJaxpr:
    """Inside the `shard_map`s around a node, since only there does JAX know along which axes a rule's results vary."""
    if (owner := scope.owner) is None:
        with node.eqn.ctx.manager:
            return trace()
    if owner.name != "shard_map":
        return _traced_at(node, owner.scope, trace)

    def inside() -> ClosedJaxpr:
        found = []
        options = dict(
            mesh=owner.params["mesh"], axis_names=owner.params["newly_manual_axes"], in_specs=(), out_specs=None
        )
        jax.eval_shape(jax.shard_map(lambda: found.append(trace()), check_vma=owner.params["check_vma"], **options))
        return found[0]

    return _traced_at(owner, owner.scope, inside)


def _on_elements(node: Operation, function: OnArrays, types: Sequence[ShapedArray], shape: Shape) -> OnArrays:
    """`function`, whose results all have this shape, for arguments that all have any one shape."""
    try:
        closed = _traced_at(node, node.scope, lambda: jax.make_jaxpr(function)(*types))
    except Exception as error:  # A user's rule may raise anything, and will again if it is ever used.
        raise Entangled from error
    inputs = list(map(Wire, types))
    results = Graph().trace(closed, inputs, Scope())
    if closed.effects or any(wire.shape != shape for wire in results):
        raise Entangled
    # A rule may call its own function, so the rules inside are looked at only when they are used.
    at = Elementwise(checks_rules=False).everywhere()
    index = tuple(new_axis((node, dim), size, may_split=False) for dim, size in enumerate(shape))
    terms, arguments = [at(wire, index) for wire in results], [at(wire, spread(wire, index)) for wire in inputs]
    for term in subterms(terms, arguments.__contains__):
        if term not in arguments and (term.op in ("load", "axis") or term.bound):
            raise Entangled

    def on_elements(*arrays: jax.Array) -> list[jax.Array]:
        evaluate = Evaluator(index, lambda term, _: Labelled(arrays[arguments.index(term)]))
        return [evaluate(term).array for term in terms]

    def on_arrays(*arrays: jax.Array) -> Arrays:
        return functools.reduce(lambda each, _: jax.vmap(each), arrays[0].shape, on_elements)(*arrays)

    return on_arrays


def _with_rule(node: Operation, is_checked: bool) -> OnArrays:
    eqn, shape = node.eqn, node.outputs[0].shape
    types, count = list(map(aval_of, eqn.invars)), len(eqn.invars)
    moving = [n for n in range(eqn.params["num_consts"], count) if holds_floats(eqn.invars[n])]
    # Each result is a call of its own, and a backward rule need not be linear in their cotangents.
    if not all(map(holds_floats, eqn.outvars)) or (node.name == "custom_vjp_call" and len(eqn.outvars) > 1):
        raise Entangled

    def of_moving(inputs: Arrays) -> OnArrays:
        return lambda *moved: rebind(eqn, [dict(zip(moving, moved)).get(n, inputs[n]) for n in range(count)])

    def pushed(*values: jax.Array) -> Arrays:
        results, tangents = jax.jvp(of_moving(values), tuple(values[n] for n in moving), values[count:])
        return [*results, *tangents]

    def pulled(*values: jax.Array) -> Arrays:
        return jax.vjp(of_moving(values), *(values[n] for n in moving))[1](list(values[count:]))

    def forward(*values: jax.Array) -> Arrays:
        return jax.vjp(of_moving(values), *(values[n] for n in moving))[0]

    def sliced(function: OnArrays, *extra: ShapedArray) -> Callable[[], OnArrays]:
        made = functools.cache(lambda: _on_elements(node, function, [*types, *extra], shape))
        if is_checked:
            made()
        return made

    primal = _on_elements(node, jaxpr_as_fun(callee_of(eqn)), types, shape)
    if node.name == "custom_jvp_call":
        rule, with_jvp = sliced(pushed, *(types[n] for n in moving)), jax.custom_jvp(primal)

        def jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
            both = rule()(*primals, *(tangents[n] for n in moving))
            return both[: len(eqn.outvars)], both[len(eqn.outvars) :]

        with_jvp.defjvp(jvp)
        return with_jvp

    first, second, with_vjp = sliced(forward), sliced(pulled, *map(aval_of, eqn.outvars)), jax.custom_vjp(primal)

    def backward(inputs: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        return tuple(map(dict(zip(moving, second()(*inputs, *cotangents))).get, range(count)))

    with_vjp.defvjp(lambda *inputs: (first()(*inputs), inputs), backward)
    return with_vjp
