"""What `explain` says of a fused function: by source line, what was fused and which large arrays stay."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator

import jax
from jax.extend import source_info_util

from jaxfold._frontend.tracing import describe
from jaxfold._fuse.costs import LEAST_SIZE, in_bytes
from jaxfold._fuse.part import Fused
from jaxfold._fuse.plan import Fusion
from jaxfold._fuse.program import is_control, nodes_in
from jaxfold._jaxpr.equations import CUSTOM_RULES
from jaxfold._terms.graph import Operation, Wire
from jaxfold._terms.indexing import can_index

# Part of the key of JAX's trace caches, so that a `jit` around a fused function is traced again for each listener.
_listener = jax.make_user_context(None)
_numbers, _heard = itertools.count(), dict[int, list[str]]()


@contextlib.contextmanager
def listening() -> Iterator[list[str]]:
    """The lines about each fused function that is traced here."""
    number = next(_numbers)
    try:
        with _listener(number):
            yield _heard.setdefault(number, [])
    finally:
        del _heard[number]


def tell(fusion: Fusion, name: str) -> None:
    if (lines := _heard.get(_listener.value)) is None:
        return
    parts, counted = sorted(fusion.parts, key=lambda part: part.node.position), set[Wire]()
    notes = [(part.node, _saving(part, fusion, counted)) for part in parts]
    notes += _staying(fusion, with_small=fusion.is_eager or not parts)
    # Equal layers come from the same lines.
    texts = Counter(f"{_line(node)}: {text}" for node, text in sorted(notes, key=lambda note: note[0].position))
    lines.append(f"{name}: {len(parts) or 'no'} part{'s' * (len(parts) != 1)} fused")
    lines += [f"  {text}" + f" ({count} times)" * (count > 1) for text, count in texts.items()]


def why_nothing(fusion: Fusion) -> str:
    reasons = dict.fromkeys(f"at {_line(node)}, {text}" for node, text in _staying(fusion, with_small=True))
    if any(wire.is_symbolic for node in nodes_in(fusion.program.root) for wire in node.outputs):
        return "its shapes are symbolic"
    return "; ".join(reasons) or "it has no scan, and no reduction, contraction or scatter of an array that it computes"


def _line(node: Operation) -> str:
    """A function of JAX's own has none, so the call of the fused function stands for it."""
    return node.line or source_info_util.summarize(source_info_util.current())


def _saving(part: Fused, fusion: Fusion, counted: set[Wire]) -> str:
    what = " and ".join(dict.fromkeys(f"`{node.name}`" for node in part.nodes))
    if (largest := part.saved) is None or largest in fusion.needs:
        return f"fused {what} into {part.kind}"
    saving = f"saves {in_bytes(largest.nbytes)}, as {describe(largest.aval)} is not stored"
    saving = f"computes {describe(largest.aval)} again" if largest in counted else saving
    counted.update(part.computed)
    return f"fused {what} into {part.kind}, which {saving}"


def _staying(fusion: Fusion, *, with_small: bool) -> Iterator[tuple[Operation, str]]:
    """The last of each chain of large arrays that XLA computes, and each other node that was turned down."""
    traits, least = fusion.context.traits, 0 if with_small else LEAST_SIZE
    loops = {node: part for part in fusion.parts for node in part.nodes}
    for wire, reader in fusion.needs.items():
        is_notable = traits[wire].is_removable and (traits[wire].is_large or reader in fusion.declined)
        goes_on = reader and fusion.context.elements.can_take(reader) and traits[reader.outputs[0]].is_removable
        is_last = not goes_on or reader in loops or reader in fusion.declined
        if wire.node and is_notable and is_last and wire.size >= least:
            reason = _reason(reader, reader in loops, fusion)
            yield wire.node, f"{describe(wire.aval)} ({in_bytes(wire.nbytes)}) stays, because {reason}"
    for node, reason in fusion.declined.items():
        is_told = any(traits[wire].is_removable and fusion.needs.get(wire) is node for wire in node.inputs)
        if not is_told and max(wire.size for wire in (*node.inputs, *node.outputs)) >= least:
            yield node, f"`{node.name}` stays, because {reason}"


def _reason(reader: Operation | None, is_read: bool, fusion: Fusion) -> str:
    if reader is None:
        return "it is returned"
    if reader in fusion.declined:
        return fusion.declined[reader]
    at = f"`{reader.name}`" + f" at {reader.line}" * bool(reader.line)
    if is_read:
        return f"the loop for {at} would compute it many times over, or cannot compute its elements one by one"
    if is_control(reader):
        return f"it goes into or comes out of {at}"
    if reader.name in CUSTOM_RULES and not fusion.context.elements.can_take(reader):
        return f"the custom rule at {reader.line} does not treat each element by itself"
    return f"{at} needs it whole" if not can_index(reader) else f"{at} makes an array of it that is needed whole"
