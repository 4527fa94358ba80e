"""Follows one dimension of a result backward through a jaxpr, to compute a single slice along it.

A sliced value keeps its rank, with size 1 in that dimension, so only parameters that spell out shapes change.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._jaxpr.equations import rebind
from jaxfold._loop.dims import COUNT, view_dimensions
from jaxfold._loop.inline import has_backward_rule, unshared
from jaxfold._loop.rewrite import shifted
from jaxfold._loop.spec import fold_p, scatter_p
from jaxfold._types import Params, Shape

Dim = int | None  # None stands for the whole value.
# The sliced dimension of each input and of each output of one use of an equation.
Variant = tuple[tuple[Dim, ...], tuple[Dim, ...]]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj convert_element_type
    copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor fmuladd ge gt imag integer_pow is_finite le
    lgamma log log1p log2 logistic lt max min mul ne neg nextafter not one_minus_square or polynomial population_count
    pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh threefry2x32 xor""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    {"argmax", "argmin"} | {f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum", "xor")}
)
_COSTLY = _REDUCTIONS | {"dot_general", "while", fold_p.name, scatter_p.name}


class Entangled(Exception):
    """A slice of the result depends on other slices of its inputs, or on an unknown operation."""


class Slice:
    """The work behind one slice of some results of `jaxpr`; `wanted` maps their numbers to dimensions."""

    def __init__(self, jaxpr: Jaxpr, wanted: dict[int, Dim]) -> None:
        self.jaxpr, self.wanted = jaxpr, wanted
        needs: dict[Var, dict[Dim, None]] = defaultdict(dict)  # Ordered sets, so that the result is repeatable.
        self.uses: list[tuple[JaxprEqn, Variant]] = []

        def need(atom: Atom, dim: Dim) -> None:
            if not isinstance(atom, Literal):
                needs[atom][dim] = None
            elif dim is not None:
                raise Entangled

        for number, dim in wanted.items():
            need(jaxpr.outvars[number], dim)
        for eqn in map(unshared, reversed(jaxpr.eqns)):
            variants = [_variant(eqn, n, dim) for n, var in enumerate(eqn.outvars) for dim in needs[var]]
            for variant in dict.fromkeys(variants):
                self.uses.append((eqn, variant))
                for atom, dim in zip(eqn.invars, variant[0], strict=True):
                    need(atom, dim)
        self.uses.reverse()
        # Work that the slices share is repeated in each, which then gets only its own part of the cotangent.
        shared = (eqn for eqn, (_, dims) in self.uses if None in dims)
        if set(wanted.values()) - {None} and has_backward_rule(shared):
            raise Entangled
        self.inputs = [list(needs[var]) for var in jaxpr.invars]

    @property
    def repeats_costly_work(self) -> bool:
        """Whether every slice would redo a reduction that they all share."""
        return any(eqn.primitive.name in _COSTLY and set(dims) == {None} for eqn, (_, dims) in self.uses)

    def __call__(self, argument: Callable[[int, Dim], jax.Array], index: jax.Array) -> list[jax.Array]:
        """Computes slice `index`. `argument(number, dim)` supplies the same slice of an input."""
        values = {(var, dim): argument(n, dim) for n, var in enumerate(self.jaxpr.invars) for dim in self.inputs[n]}

        def read(atom: Atom, dim: Dim) -> jax.Array:
            return atom.val if isinstance(atom, Literal) else values[atom, dim]

        for eqn, (in_dims, out_dims) in self.uses:
            results = _apply(eqn, list(map(read, eqn.invars, in_dims)), in_dims, out_dims, index)
            values.update(zip(zip(eqn.outvars, out_dims), results))
        return [jnp.asarray(read(self.jaxpr.outvars[number], dim)) for number, dim in self.wanted.items()]


def _variant(eqn: JaxprEqn, output: int, dim: Dim) -> Variant:
    if dim is None:
        return (None,) * len(eqn.invars), (None,) * len(eqn.outvars)
    if eqn.primitive in (fold_p, scatter_p):
        loop = eqn.params["loop"]
        axis = _only([a for a in range(len(loop.grid)) if loop.out_dims[output][a] == dim and a not in loop.keyed])
        inputs = tuple(None if operand.dims[axis] == COUNT else operand.dims[axis] for operand in loop.operands)
        return inputs, tuple(dims[axis] for dims in loop.out_dims)
    shapes = [aval_of(atom).shape for atom in eqn.invars]
    dims = _input_dims(eqn.primitive.name, eqn.params, shapes, aval_of(eqn.outvars[output]).shape, dim)
    return (*dims, *[None] * (len(shapes) - len(dims))), (dim,) * len(eqn.outvars)


def _only(candidates: Sequence[int]) -> int:
    if not candidates:
        raise Entangled
    return candidates[0]


def _input_dims(name: str, params: Params, shapes: list[Shape], out: Shape, dim: int) -> Sequence[Dim]:
    """The dimension of each leading input that feeds dimension `dim` of the output."""
    same = [dim] * len(shapes)
    match name:
        case _ if name in ELEMENTWISE or (name == "bitcast_convert_type" and shapes[0] == out):
            return [dim if shape and shape[dim] != 1 else None for shape in shapes]
        case _ if name in _REDUCTIONS:
            return [view_dimensions(len(shapes[0]), params["axes"])[dim]]
        case "random_wrap" | "random_unwrap" if dim < len(shapes[0]):
            return same
        case "iota":
            return []
        case "broadcast_in_dim":
            sources = params["broadcast_dimensions"]
            return [sources.index(dim)] if dim in sources and shapes[0][sources.index(dim)] != 1 else []
        case "transpose":
            return [params["permutation"][dim]]
        case "reshape" | "squeeze":
            order = (name == "reshape" and params["dimensions"]) or range(len(shapes[0]))
            sizes, wanted = [shapes[0][d] for d in order], (math.prod(out[:dim]), out[dim])
            return [_only([d for n, d in enumerate(order) if (math.prod(sizes[:n]), sizes[n]) == wanted])]
        case "stack" if dim != params["axis"]:
            return [dim - (dim > params["axis"])] * len(shapes)
        case "unstack":
            return [dim + (dim >= params["axis"])]
        case "concatenate" if dim != params["dimension"]:
            return same
        case "split" if dim != params["axis"]:
            return same
        case "rev" if dim not in params["dimensions"]:
            return same
        case "pad" if tuple(params["padding_config"][dim]) == (0, 0, 0):
            return [dim]
        case "slice" | "dynamic_slice" | "tile" if shapes[0][dim] == out[dim] and len(shapes[0]) == len(out):
            return [dim]
        case "dynamic_update_slice" if shapes[1][dim] == out[dim]:
            return [dim, dim]
        case "dot_general":
            (left_sum, right_sum), (left_batch, right_batch) = params["dimension_numbers"]
            left = [(d, None) for d in view_dimensions(len(shapes[0]), [*left_sum, *left_batch])]
            right = [(None, d) for d in view_dimensions(len(shapes[1]), [*right_sum, *right_batch])]
            return [*zip(left_batch, right_batch), *left, *right][dim]
        case "gather":
            numbers = params["dimension_numbers"]
            if dim not in numbers.offset_dims:
                source = view_dimensions(len(out), numbers.offset_dims).index(dim)
                paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
                return [paired.get(source), source]
            windows = view_dimensions(len(shapes[0]), numbers.collapsed_slice_dims + numbers.operand_batching_dims)
            source = windows[numbers.offset_dims.index(dim)]
            if shapes[0][source] == out[dim] and source not in numbers.start_index_map:
                return [source]
    raise Entangled


def _apply(
    eqn: JaxprEqn, inputs: list[jax.Array], in_dims: Sequence[Dim], out_dims: Sequence[Dim], index: jax.Array
) -> list[jax.Array]:
    params, dim = eqn.params, next((dim for dim in out_dims if dim is not None), None)
    if dim is None:
        return rebind(eqn, inputs)
    if eqn.primitive in (fold_p, scatter_p):
        loop = params["loop"]
        axis = next(a for a in range(len(loop.grid)) if [dims[a] for dims in loop.out_dims] == list(out_dims))
        return shifted(loop.replace(grid=_unit(loop.grid, axis)).with_values(inputs), axis, index).bind()
    changes: dict[str, Shape] = {
        key: _unit(params[key], dim) for key in ("shape", "new_sizes", "limit_indices") if key in params
    }
    if "slice_sizes" in params and in_dims[0] is not None:
        changes["slice_sizes"] = _unit(params["slice_sizes"], in_dims[0])
    if eqn.primitive.name == "iota" and dim == params["dimension"]:
        return [lax.broadcast(index.astype(params["dtype"]), changes["shape"])]
    return rebind(eqn, inputs, **changes)


def _unit(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], 1, *shape[dim + 1 :])
