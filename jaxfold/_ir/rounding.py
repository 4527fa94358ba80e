"""The rules of rounding. They are the same under every `Config`, and the verifier holds them.

1. A product that is added to something is fused with that sum: `algebra.op` builds an `fma`, and a `Reduce` of products
   fuses each. A renderer fuses nothing by itself. A difference is never fused, since `x * y - m` must be exactly 0
   where `m` is the maximum of such products.
2. The terms of a sum may be regrouped, unless its length is in `Rounding.ordered`. A kernel with such sums also never
   stores a bare product, so that rule 1 does not depend on which tiles fit in memory.
3. With `Rounding.narrows`, a computed float32 factor of a product with 16-bit data, such as attention's weights, may
   lose mantissa down to that type's, but never range. So it becomes bfloat16 beside bfloat16, and TF32 beside float16,
   whose own range is too small. Wider data that was read from an array keeps its bits.
4. The float32 factors of a dot that `allows_tf32` may be rounded to that, be they data or not. On a target with tensor
   cores, those of an ordered sum always are, so that it does not matter which kernels use the tensor cores.
5. With `Rounding.approximates`, `exp` may be the hardware's approximation. So may a quotient that rule 3 or 4 rounds.
"""

from collections.abc import Callable, Mapping, Sequence

from jaxfold._ir.algebra import MATHS, as_contraction, cast, is_op, op
from jaxfold._ir.nodes import HALVES, Buffer, Expr, Kernel, Load, Map, Reduce, Store, is_float, itemsize, nodes
from jaxfold._ir.rewrite import with_expressions

TF32 = "tf32"
Stores = Mapping[Buffer, Sequence[Store]]


def is_unfused(node: Expr) -> bool:
    return is_op(node, "add") and is_float(node.dtype) and any(is_op(child, "mul") for child in node.children)


def ordered_sums(kernel: Kernel) -> set[tuple[int, str | None]]:
    """Two kernels of one loop round their ordered sums alike if this is equal."""
    found = (node for node in nodes(kernel.expressions) if isinstance(node, Reduce) and node.ordered)
    return {(node.axis.extent, node.precision) for node in found}


def approximate(kernel: Kernel) -> Kernel:
    def cheaper(node: Expr) -> Expr:
        is_exp = is_op(node, "exp") and node.dtype == "float32"
        return Map("approximate_exp", node.children, node.dtype) if is_exp else node

    return with_expressions(kernel, cheaper) if kernel.rounding.approximates else kernel


def narrowed(factor: Expr) -> Expr:
    """The 16-bit value that `factor` widens, or else `factor`."""
    return factor.children[0] if is_op(factor, "cast") and factor.children[0].dtype in HALVES else factor


def allowed_type(node: Expr) -> str | None:
    """The 16-bit type of both factors of a contraction, if they have one, or else TF32 if its dot allows that."""
    if (contraction := as_contraction(node)) is None:
        return None
    first, second = narrowed(contraction.left).dtype, narrowed(contraction.right).dtype
    if first == second and first in HALVES:
        return first
    (body,) = node.children
    product = body.children[1] if contraction.mask else body
    return TF32 if isinstance(product, Map) and product.allows_tf32 else None


def rounded(factor: Expr, precision: str) -> Expr:
    """In that 16-bit type, or as a float32 in TF32."""
    if precision != TF32:
        return cast(factor, precision)
    return factor if narrowed(factor) is not factor else op("tf32", factor)


def rounded_type(factors: Sequence[Expr], stores: Stores) -> str | None:
    """What the factors may be rounded to, if anything."""
    data = _sources(factors, _moved, stores) | _sources(factors, _adjusted, stores)
    if any(itemsize(dtype) > 1 and dtype not in HALVES for dtype in data):
        return None
    halves = _sources(factors, _scaled, stores)
    return TF32 if "float16" in halves else "bfloat16" if "bfloat16" in halves else None


# Each of these gives the children whose data the node still counts as. One that lacks an axis is a scale or an offset.


def _moved(node: Map) -> Sequence[Expr]:
    return node.children if node.op in ("select", "cast") else ()


def _adjusted(node: Map) -> Sequence[Expr]:
    """Arithmetic is included, since the compiler itself may have grouped an array with another factor."""
    return [
        child
        for child in node.children
        if child.axes == node.axes and node.op.removeprefix("approximate_") not in MATHS
    ]


def _scaled(node: Map) -> Sequence[Expr]:
    children = {"mul": node.children, "neg": node.children, "div": node.children[:1]}.get(node.op, _moved(node))
    return [child for child in children if child.axes == node.axes]


def _sources(factors: Sequence[Expr], follow: Callable[[Map], Sequence[Expr]], stores: Stores) -> set[str]:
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
            pending += [store.value for store in stores[node.buffer]]
        elif isinstance(node, Map):
            pending += follow(node)
    return found
