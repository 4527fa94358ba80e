"""Draws the source of a random function body, for the property test.

Bodies are well conditioned. Floats stay within about [-1, 1], no operation magnifies an error much, and nothing that
jumps (a comparison, a floor, an index) reads a float that was rounded. Two right programs therefore agree closely.
"""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxfold as jf


@jax.custom_jvp
def with_jvp(x):
    return jnp.sin(x)


@jax.custom_vjp
def with_vjp(x):
    return x * x / 2


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), tangents[0] / 2))
with_vjp.defvjp(lambda x: (with_vjp(x), x), lambda x, cotangent: (cotangent * (x + 1) / 2,))

NAMES = {"jax": jax, "jnp": jnp, "lax": lax, "jf": jf, "with_jvp": with_jvp, "with_vjp": with_vjp}

# A slot is `$` and a letter; the same slot twice is the same value. Those of one template broadcast together.
#   f, g: floats    d, e: floats never rounded    i, j: ints    p, q: booleans    P, N: a scalar boolean, a scalar int
#   v: a float with at least one dimension    u: any value with one    a, n: an axis of the latter, and its size
ROUNDING = """
    ($f + $g) / 2; $f * $g; $f / (2 + $g); jnp.tanh($f - $g); jnp.exp($f - 1); jnp.expm1($f) / 2; jnp.log1p($f / 2)
    jnp.log(2 + $f) - 0.5; jnp.sin($f); jnp.cos(2 * $f); jnp.sqrt(2 + $f) - 1; lax.rsqrt(2 + $f); $f ** 3
    (2 + $f) ** $g / 3; jnp.arctan2($f, 2 + $g); jnp.logaddexp($f, $g) - 0.7; lax.erf($f); jax.nn.sigmoid(4 * $f)
    jax.nn.gelu($f); with_jvp($f); with_vjp($f); jax.jit(jnp.multiply)($f, $g); jax.checkpoint(jnp.tanh)($f)
    lax.cond($P, lambda: $f * $g, lambda: ($f - $g) / 2); lax.switch($N % 3, [jnp.sin, jnp.negative, jnp.tanh], $f)
    lax.cond($P, lambda: jnp.tensordot($v, $v, $v.ndim) / $v.size, lambda: $v.mean())
    lax.fori_loop(0, 3, lambda _, s: (s + $g) / 2, $f * $g); $v.mean($a); $v.mean(); ($v * $g).sum($a) / $n
    $v.prod($a); jnp.cumsum($v, $a) / $n; jax.nn.softmax($v, $a); jax.nn.logsumexp($v, $a) / 6
    jnp.tensordot($v, $v * $g, ($a, $a)) / $n; $v @ jnp.resize(table, ($v.shape[-1], 3)) / $v.shape[-1]
    $v[..., None] * table[0]; $v.at[$N % 3].add(0.5) / 1.5; lax.scan(lambda s, x: ((s + x) / 2, s * x), $v[0], $v)[1]
    jf.reduce(jf.reducers.mean, $v, axis=$a, prologue=jnp.sin, stop=$N % 9, implementation=implementation).astype(F)
    jf.fold(lambda s, x: (x - s) / 2, 0.0, $v, axis=$a, reverse=True, implementation=implementation)
    jf.accumulate(jf.reducers.affine, ($v / 2, $v / 2), axis=$a, implementation=implementation).astype(F)
"""
NO_GRADIENT = "lax.while_loop(lambda s: s[0] < $N % 4, lambda s: (s[0] + 1, jnp.sin(s[1])), (I(0), $f))[1]"
# Continuous, but their derivatives jump.
KINKS = "abs($f); jnp.maximum($f, $g); jnp.minimum($f, $g); jax.nn.relu($f); jnp.clip($f, -0.5, 0.25); $v.max($a)"
EXACT = """
    -$f; jnp.where($p, $f, $g); jnp.floor(4 * $e) / 4; jnp.round($e); jnp.sign($e); $p.astype(F)
    ($i % 16).astype(F) / 16; $d < $e; $d >= $e; $d == $e; $i <= $j; $i != $j; $p & $q; $p | ~$q; $p ^ $q
    $i + $j; $i - $j; $i * $j; $i & $j; $i ^ $j; $i >> 2; $i << 3; $i // ($j | 1); $i % 7; jnp.maximum($i, $j)
    jnp.where($p, $i, $j); (16 * abs($e)).astype(I); $i.astype('int8').astype(I); $i.sum(dtype=I); $p.any(); $p.all()
    jnp.argmax(jnp.atleast_1d($e), -1).astype(I); $i + lax.iota(I, jnp.atleast_1d($i).shape[-1])
    table[$i % 5]; table[$i % 5, $j % 3]; table.at[$i % 9].get(mode='fill', fill_value=0)
    lax.dynamic_slice(table, ($N % 6, $N % 2), (2, 2)); $u.T; $u.ravel(); $u.reshape($u.shape[::-1]); jnp.flip($u, $a)
    $u[::2]; $u[..., -1]; $u[$n // 2 :]; jnp.expand_dims($u, $a); jnp.broadcast_to($u, (2, *$u.shape)); jnp.roll($u, 1)
    jnp.concatenate([$u, $u[::-1]], $a); jnp.stack([$f, -$f], -1); jnp.pad($u, (1, 2))
    jnp.take($u, $N % 3, $a, mode='clip')
    lax.dynamic_update_index_in_dim($u, jnp.take($u, 0, $a), $N % 4, $a); $u.at[$N % 3].set($u[-1])
"""
KINDS = dict.fromkeys("fgdev", "f") | dict.fromkeys("ijN", "i") | dict.fromkeys("pqP", "b")
MOST_ENTRIES = 300


def templates(text):
    return [template.strip() for template in re.split("[;\n]", text) if template.strip()]


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str  # "f", "i" or "b"
    exact: bool


class Body:
    """Lines of code over `inputs`, which maps a name to its type and whether it is exact."""

    def __init__(self, random, dtypes, inputs, differentiable):
        self.random, self.dtypes, self.differentiable = random, dtypes, differentiable
        self.lines, self.values, self.unused, self.types = [], [], [], {}
        for name, (array_type, exact) in inputs.items():
            self._record(name, array_type, exact)
        self.values = [value for value in self.values if value.name != "table"]

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def _record(self, name, array_type, exact):
        kind = "b" if array_type.dtype == bool else "i" if jnp.issubdtype(array_type.dtype, jnp.integer) else "f"
        self.types[name] = array_type
        self.values.append(Value(name, array_type.shape, kind, exact or kind != "f"))
        return self.values[-1]

    def _type_of(self, expression):
        names = NAMES | self.dtypes | {"implementation": "xla"}
        return jax.eval_shape(lambda values: eval(expression, names | values), self.types)

    def let(self, expression, exact):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return self._record(name, self._type_of(expression), exact)

    def pick(self, kind, exact=False):
        """A value, more likely a recent one."""
        fitting = [value for value in self.values if kind in (None, value.kind) and (value.exact or not exact)]
        if not fitting:
            return self.convert(self.pick("f", exact=True), kind)
        return self.choose(fitting[-2:] if self.random.random() < 0.5 else fitting)

    def convert(self, value, kind):
        if value.kind == kind:
            return value
        forms = {"fb": "{} > 0", "ib": "{} % 3 > 0", "bf": "{}.astype(F)", "if": "({} % 16).astype(F) / 16"}
        forms |= {"bi": "{}.astype(I)", "fi": "(16 * abs({})).astype(I)"}
        return self.let(forms[value.kind + kind].format(value.name), True)

    def within(self, value, shape):
        """`value`, or part of it, in a shape that broadcasts to `shape`."""
        while len(value.shape) > len(shape) or any(n not in (1, m) for n, m in zip(value.shape[::-1], shape[::-1])):
            axis = self.random.integers(len(value.shape))
            if value.kind == "f" and not value.exact:
                value = self.let(f"{value.name}.mean({axis})", False)
            else:
                value = self.let(f"{value.name}.{self.choose(['max', 'min'])}({axis})", True)
        return value

    def grow(self):
        group = self.choose([ROUNDING, ROUNDING, KINKS, EXACT, EXACT])
        template = self.choose(templates(group) + [NO_GRADIENT] * (group is ROUNDING and not self.differentiable))
        slots, shape = {}, None
        for slot in sorted(set(re.findall(r"\$([^an])", template)), key=lambda slot: (slot not in "uv", slot)):
            value = self.pick(KINDS.get(slot), exact=slot in "de" or (group is KINKS and self.differentiable))
            if slot in "uv" and not value.shape:
                value = self.let(f"jnp.stack([{value.name}] * 3)", value.exact)
            if slot in "PN":
                value = self.within(value, ())
            elif shape is None:
                shape = value.shape
            else:
                value = self.within(value, shape)
            slots[slot] = value
        words = {slot: value.name for slot, value in slots.items()}
        if shape:
            axis = self.random.integers(len(shape))
            words |= {"a": str(axis), "n": str(shape[axis])}
        expression = re.sub(r"\$(.)", lambda match: words[match[1]], template)
        result = self._type_of(expression).shape
        if len(result) <= 3 and 0 < math.prod(result) <= MOST_ENTRIES:
            exact = group is not ROUNDING and all(value.exact for value in slots.values())
            self.unused = [value for value in self.unused if value not in slots.values()]
            self.unused.append(self.let(expression, exact))

    def result(self, kind, shape):
        """The name of a value of this kind and shape that depends on all the new work that it may."""
        for _ in range(self.random.integers(2, 9)):
            self.grow()
        ends = [value for value in self.unused if kind == "f" or value.exact] or [self.pick(kind)]
        self.unused = [value for value in self.unused if value not in ends]
        names = [self.within(self.convert(value, kind), shape).name for value in ends]
        joined = {"f": f"({' + '.join(names)}) / {len(names)}", "i": " + ".join(names), "b": " ^ ".join(names)}
        return self.let(f"jnp.broadcast_to({joined[kind]}, {shape})", False).name


def dyadic(random, shape, dtype):
    """Multiples of 1/16 in [-1, 1], which every float type holds exactly."""
    return np.asarray(random.integers(-16, 17, shape) / 16).astype(dtype)
