"""A digest of everything that a traced loop computes, equal for loops made from equal fresh lambdas.

Which operands hold the same array changes neither a result nor a schedule, so it does not count.
"""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jaxfold._jaxpr.atoms import Atom
from jaxfold._jaxpr.draws import is_partitionable
from jaxfold._loop.inline import EXPANSIONS, expansion, unshared
from jaxfold._loop.operands import Operand
from jaxfold._loop.spec import Loop, Part

# Names change no value. Nor do derivative rules, once each primitive that stands for a derivative is expanded.
_IGNORED_PARAMS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy", "name"}
_REMEMBERED_TYPES = 1024  # Every eager call takes a digest, and printing its types would be most of that.
_digests = weakref.WeakKeyDictionary[Jaxpr, str]()


def fingerprint(loop: Loop | Part) -> str:
    return hashlib.sha256("\0".join(_words(loop)).encode()).hexdigest()


@functools.lru_cache(maxsize=_REMEMBERED_TYPES)
def _type_name(aval: AbstractValue) -> str:
    return str(aval)


def _words(item: object) -> Iterator[str]:
    yield type(item).__name__
    if isinstance(item, Loop | Part | Operand):
        yield from _words([getattr(item, field.name) for field in dataclasses.fields(item) if field.compare])
    elif isinstance(item, Jaxpr | ClosedJaxpr):
        yield from _words(list(getattr(item, "consts", ())))
        yield _jaxpr_digest(item if isinstance(item, Jaxpr) else item.jaxpr)
    elif isinstance(item, tuple | list):
        yield str(len(item))
        for element in item:
            yield from _words(element)
    elif isinstance(item, jax.Array) and jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key):
        yield from _words((str(item.dtype), jax.random.key_data(item)))
    elif hasattr(item, "__array__") and not isinstance(item, type):
        array = np.asarray(item)
        yield f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    elif callable(item) and not isinstance(item, type):
        yield str(id(item))  # A callback. Whoever keeps the digest keeps the loop, so the id is not reused.
    else:
        yield repr(item)


def _jaxpr_digest(jaxpr: Jaxpr) -> str:
    """What `jit` has traced comes again and again, as the same object."""
    if jaxpr not in _digests:
        _digests[jaxpr] = hashlib.sha256("\0".join(_jaxpr_words(jaxpr)).encode()).hexdigest()
    return _digests[jaxpr]


def _jaxpr_words(jaxpr: Jaxpr) -> Iterator[str]:
    numbers: dict[Var, int] = {}

    def atoms(variables: Sequence[Atom]) -> Iterator[str]:
        for atom in variables:
            if isinstance(atom, Literal):
                yield from _words(np.asarray(atom.val))
            else:
                yield str(numbers.setdefault(atom, len(numbers)))
            yield _type_name(atom.aval)
        yield ";"

    yield from atoms([*jaxpr.constvars, *jaxpr.invars])
    for eqn in map(unshared, jaxpr.eqns):
        yield eqn.primitive.name
        if is_partitionable(eqn) is False:
            yield "not partitionable"
        if eqn.primitive in EXPANSIONS:
            yield from _words(expansion(eqn))
        else:
            yield from _words([item for item in sorted(eqn.params.items()) if item[0] not in _IGNORED_PARAMS])
        yield from atoms(eqn.invars)
        yield from atoms(eqn.outvars)
    yield from atoms(jaxpr.outvars)
