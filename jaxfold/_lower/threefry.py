"""Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"), as JAX uses it."""

from jaxfold._ir.algebra import ZERO, add, eq, op, pair, parts, select
from jaxfold._ir.nodes import INDEX, Const, Expr, Index
from jaxfold._lower.values import Value

_ROUNDS, _ROUNDS_PER_KEY = 20, 4
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def encrypted(first_key: Expr, second_key: Expr, left: Expr, right: Expr) -> tuple[Expr, Expr]:
    keys = first_key, second_key, op("xor", op("xor", first_key, second_key), _PARITY)
    left, right = add(left, first_key), add(right, second_key)
    for done in range(1, _ROUNDS + 1):
        left = add(left, right)
        right = op("xor", _rotated(right, _ROTATIONS[(done - 1) % len(_ROTATIONS)]), left)
        if done % _ROUNDS_PER_KEY == 0:
            turn = done // _ROUNDS_PER_KEY
            left, right = add(left, keys[turn % 3]), add(right, add(keys[(turn + 1) % 3], turn))
    return left, right


def _rotated(word: Expr, places: int) -> Expr:
    """LLVM makes one instruction of this."""
    return op("or", op("shl", word, places), op("shr", word, 32 - places))


def _wrapped(words: Value, index: Index) -> Expr:
    return pair(words.at((*index, ZERO)), words.at((*index, Const(1, INDEX))))


def _unwrapped(keys: Value, index: Index) -> Expr:
    return select(eq(index[-1], 0), *parts(keys.at(index[:-1])))


KEY_RULES = {"random_wrap": _wrapped, "random_unwrap": _unwrapped}  # From the input and an index to an element.
