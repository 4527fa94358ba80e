"""Says which factors of a contraction may be rounded for tensor cores, and to what.

A computed float32 factor of a product with 16-bit data, such as attention's weights, may lose mantissa down to that
type's, but never range. So it becomes bfloat16 beside bfloat16, and TF32 beside float16, whose own range is too small.
Wider data that was read from an array keeps its bits.
"""

from collections.abc import Callable, Sequence

from jax import lax

from jaxfold._cuda.survey import Survey
from jaxfold._ir.algebra import MATHS, is_op
from jaxfold._ir.nodes import HALVES, Expr, Load, Map, itemsize
from jaxfold._loop.inline import loop_equations
from jaxfold._loop.spec import Loop

TF32 = "tf32"

_DEFAULT_PRECISIONS = (None, (lax.Precision.DEFAULT,) * 2, lax.DotAlgorithmPreset.DEFAULT)


def allows_rounding(loop: Loop) -> bool:
    """False if any dot asks for a precision. That binds the whole kernel, as the dot's derivatives are plain sums."""
    dots = (eqn for eqn in loop_equations(loop) if eqn.primitive.name == "dot_general")
    return all(dot.params["precision"] in _DEFAULT_PRECISIONS for dot in dots)


def narrowed(factor: Expr) -> Expr:
    """The 16-bit value that `factor` widens, or else `factor`."""
    return factor.children[0] if is_op(factor, "cast") and factor.children[0].dtype in HALVES else factor


def exact_type(factors: Sequence[Expr]) -> str | None:
    """The 16-bit type of both factors, if they have one."""
    first, second = (narrowed(factor).dtype for factor in factors)
    return first if first == second and first in HALVES else None


def rounded_type(factors: Sequence[Expr], survey: Survey) -> str | None:
    """What the factors may be rounded to, if anything."""
    data = _sources(factors, _moved, survey) | _sources(factors, _adjusted, survey)
    if any(itemsize(dtype) > 1 and dtype not in HALVES for dtype in data):
        return None
    halves = _sources(factors, _scaled, survey)
    return TF32 if "float16" in halves else "bfloat16" if "bfloat16" in halves else None


# Each of these gives the children whose data the node still counts as. One that lacks an axis is a scale or an offset.


def _moved(node: Map) -> Sequence[Expr]:
    return node.children if node.op in ("select", "cast") else ()


def _adjusted(node: Map) -> Sequence[Expr]:
    """Arithmetic is included, since the compiler itself may have grouped an array with another factor."""
    return [child for child in node.children if child.axes == node.axes and node.op not in MATHS]


def _scaled(node: Map) -> Sequence[Expr]:
    children = {"mul": node.children, "neg": node.children, "div": node.children[:1]}.get(node.op, _moved(node))
    return [child for child in children if child.axes == node.axes]


def _sources(factors: Sequence[Expr], follow: Callable[[Map], Sequence[Expr]], survey: Survey) -> set[str]:
    """The dtypes of the arrays and of the 16-bit values that `follow` leads to, through local buffers too."""
    found, seen, pending = set(), set(), list(factors)
    while pending:
        node = pending.pop()
        if node in seen or node.dtype == "bool":
            continue
        seen.add(node)
        if node.dtype in HALVES or (isinstance(node, Load) and node.buffer.kind != "local"):
            found.add(node.dtype)
        elif isinstance(node, Load):
            pending += [store.value for store in survey.stores[node.buffer]]
        elif isinstance(node, Map):
            pending += follow(node)
    return found
