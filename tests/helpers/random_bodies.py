"""Draws the source of a random function body, for the property test.

Bodies are well conditioned. Floats stay within about [-1, 1], no operation magnifies an error much, and nothing that
jumps (a comparison, a floor, an index) reads a float that was rounded. Two right programs therefore agree closely.
"""

import math
import re
from typing import NamedTuple

import numpy as np


def templates(text):
    return [template.strip() for template in re.split("[;\n]", text) if template.strip()]


# A slot is `$` and a letter; the same slot twice is the same value. Those of one template broadcast together.
#   f, g: floats    d, e: floats never rounded    i, j: ints    p, q: booleans    S, N, P: a scalar float, int, boolean
#   v: a float with at least one dimension    u: any value with one    a, n: an axis of the latter, and its size
#   h: a function of one float, often with a custom rule
# NumPy finds the result's type, far sooner than JAX would. What it cannot run has the type of what follows `=>`, or
# else of its slots.
ARITHMETIC = templates("($f + $g) / 2; $f * $g; $f * $g; $f / (2 + $g); $h($f); $h($f) * $g; $v[..., None] * $S")
FUNCTIONS = templates("""
    jnp.tanh($f - $g); jnp.exp($f - 1); jnp.expm1($f) / 2; jnp.log1p($f / 2); jnp.log(2 + $f) - 0.5; jnp.sin($f)
    jnp.cos(2 * $f); jnp.sqrt(2 + $f) - 1; lax.rsqrt(2 + $f); $f ** 3; (2 + $f) ** $g / 3; jnp.arctan2($f, 2 + $g)
    jnp.logaddexp($f, $g) - 0.7; lax.erf($f); jax.nn.sigmoid(4 * $f); jax.nn.gelu($f); jax.nn.softmax($v, $a)
    jax.nn.logsumexp($v, $a) / 6 => $v.sum($a); $v.prod($a); jnp.cumsum($v, $a) / $n; $v.mean($a); $v.mean()
    $v.at[$N % 3].add(0.5) / 1.5
""")
CONTRACTIONS = templates("""
    ($v * $g).sum($a) / $n; ($v * $g).mean(); jnp.tensordot($v, jnp.broadcast_to($g, $v.shape), ($a, $a)) / $n
    $v @ jnp.resize($g, ($v.shape[-1], 3)) / $v.shape[-1]
""")
ALGEBRA = templates("""
    jnp.linalg.solve(matrix($v, 2)[::-1], matrix($g, 2)[0]).astype(F) / 2 => jnp.zeros(2)
    jnp.linalg.inv(matrix($v, 5)[::-1]).astype(F) => jnp.eye(5)
    jnp.linalg.slogdet(matrix($v, 3))[1].astype(F) / 4 => 0.0
    jnp.linalg.cholesky(matrix($v, 3)).astype(F) / 2 => jnp.eye(3); jnp.linalg.det(matrix($v, 4)).astype(F) / 32 => 0.0
    lax.linalg.triangular_solve(matrix($v, 6), matrix($g, 6)[:2], lower=$a > 0).astype(F) / 2 => jnp.zeros((2, 6))
    jnp.convolve($v.ravel(), jnp.resize($g, 3)) / 3; jnp.correlate($v.ravel(), jnp.resize($g, 2), 'same') / 2
    jnp.interp($e, jnp.linspace(-2, 2, 7, dtype='float32') + 1 / 99, jnp.resize($g, 7)).astype(F) => $e; root($f) => $f
""")
CONTROL = templates("""
    jax.jit(jnp.multiply)($f, $g); jax.checkpoint($h)($f); lax.cond($P, lambda: $f * $g, lambda: ($h($f) - $g) / 2)
    lax.switch($N % 3, [$h, jnp.negative, jnp.tanh], $f); lax.fori_loop(0, 3, lambda _, s: (s + $g) / 2, $f * $g)
    lax.cond($P, lambda: jnp.tensordot($v, $v, $v.ndim) / $v.size, lambda: $v.mean()) => $v.sum()
    lax.scan(lambda s, x: ((s + x) / 2, s * $h(x)), $v[0], $v)[1]
""")
# Draws are float32 at any width, since a wider one has other bits.
DRAWS = templates("""
    $f * jax.random.uniform(jax.random.split(jax.random.PRNGKey($N % 8))[1], $f.shape, 'float32').astype(F)
    jnp.where(jax.random.bernoulli(jax.random.fold_in(jax.random.key(1), $N % 8), jnp.float32(0.5), $f.shape), $f, 0)
""")
NO_GRADIENT = templates("lax.while_loop(lambda s: s[0] < $N % 4, lambda s: (s[0] + 1, s[1] / -2), (I(0), $f))[1]")
NESTED = templates("""
    jf.reduce(R.mean, $v, axis=$a, prologue=$h, stop=$N % 9, **KERNEL).astype(F) => $v.sum($a)
    jf.reduce(R.sum, $v, axis=$a, prologue=lambda t: $h(t) * $S, **KERNEL).astype(F) / $n => $v.sum($a)
    jf.fold(lambda s, t: ($h(t) - s) / 2, $v.mean($a), $v, axis=$a, reverse=True, **KERNEL) => $v.sum($a)
    jf.accumulate(R.affine, $v / 2, axis=$a, prologue=lambda t: (t, $h(t)), **KERNEL).astype(F)
    jf.scatter($v, ($N % 4)[None], $v[:1], lambda old, new: (old + $h(new)) / 2, **KERNEL)
""")
# Continuous, but their derivatives jump.
KINKS = templates("""
    abs($f); jnp.maximum($f, $g); jnp.minimum($f, $g); jax.nn.relu($f); jnp.clip($f, -0.5, 0.25); $v.max($a)
    jnp.sort($v[..., :64]); lax.top_k($v.ravel()[:64], 1 + ($n > 1))[0] => $v.ravel()[: 1 + ($n > 1)]
""")
EXACT = templates("""
    -$f; jnp.where($p, $f, $g); jnp.floor(4 * $e) / 4; jnp.round($e); jnp.sign($e); $p.astype(F)
    ($i % 16).astype(F) / 16; $d < $e; $d >= $e; $d == $e; $i <= $j; $i != $j; $p & $q; $p | ~$q; $p ^ $q
    $i + $j; $i - $j; $i * $j; $i & $j; $i ^ $j; $i >> 2; $i << 3; $i // ($j | 1); $i % 7; jnp.maximum($i, $j)
    jnp.where($p, $i, $j); (16 * abs($e)).astype(I); $i.astype('int8').astype(I); $p.any(); $p.all()
    $i.astype('int32').sum().astype(I); jnp.argmax(jnp.atleast_1d($e), -1).astype(I)
    jnp.argsort(jnp.atleast_1d($e)[..., :64], stable=True).astype(I)
    jnp.searchsorted(jnp.arange(-4, 4) / 4, $e).astype(I)
    $i + lax.iota(I, jnp.atleast_1d($i).shape[-1]) => jnp.atleast_1d($i)
    $i + (jax.random.bits(jax.random.key($N % 8), $i.shape, 'uint8') % 16).astype(I)
    lax.bitcast_convert_type($i.astype('int32'), 'int8')[..., 0].astype(I)
    lax.stop_gradient($e).astype('float8_e4m3fn').astype(F)
    $u.T; $u.ravel(); $u.reshape($u.shape[::-1]); jnp.flip($u, $a); $u[::2]; $u[..., -1]; $u[$n // 2 :]
    jnp.expand_dims($u, $a); jnp.broadcast_to($u, (2, *$u.shape)); jnp.roll($u, 1); jnp.pad($u, (1, 2))
    jnp.concatenate([$u, $u[::-1]], $a); jnp.stack([$f, -$f], -1); jnp.take($u, $N % 3, $a, mode='clip')
    lax.dynamic_update_index_in_dim($u, jnp.take($u, 0, $a), $N % 4, $a); $u.at[$N % 3].set($u[-1])
""")
# A table is made from the captured `table` or the element's `row`, perhaps changed, and then indexed.
_TABLES = ["row", "(table * $S)", *["table"] * 6, *["(row * table)"] * 4]
_CHANGES = ["{}", *["$h({})"] * 8, "(jnp.cumsum({} ** 2, 0) / len(table))"]
_READS = templates("""
    {}[$i.astype('int32') % len(table)] => table[$i]; {}[$N.astype('int32') % len(table)] => table[0]
    {}.at[$i.astype('int32')].get(mode='fill', fill_value=0) => table[$i]
    lax.dynamic_slice_in_dim({}, $N.astype('int32') % 99, 2) => table[:2]
    lax.cond($P, lambda: {}[$N.astype('int32') % len(table)], lambda: -table[0]) => table[0]
""")
LOOKUPS = [
    read.format(change.format(table)) for read in _READS[:2] * 2 + _READS for change in _CHANGES for table in _TABLES
]

KINDS = dict.fromkeys("fgdevS", "f") | dict.fromkeys("ijN", "i") | dict.fromkeys("pqP", "b")
CONVERSIONS = {"fb": "{} > 0", "ib": "{} % 3 > 0", "bf": "{}.astype(F)", "if": "({} % 16).astype(F) / 16"}
CONVERSIONS |= {"bi": "{}.astype(I)", "fi": "(16 * abs({})).astype(I)"}
MOST_ENTRIES = 300


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str  # "f", "i" or "b"
    exact: bool


class Chooser:
    def __init__(self, random):
        self.random = random

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability


class Body(Chooser):
    """Lines of code over a table and some `Value`s, first an exact float, with `functions` for the slot `h`."""

    def __init__(self, random, inputs, table_shape, functions, differentiable):
        super().__init__(random)
        self.values, self.functions, self.differentiable = list(inputs), functions, differentiable
        self.lines, self.unused, self.groups, self.table = [], [], [], np.zeros(table_shape)

    def _type_of(self, expression):
        names = {
            value.name: np.zeros(value.shape, {"f": float, "i": int, "b": bool}[value.kind]) for value in self.values
        }
        names |= dict.fromkeys(self.functions, np.negative) | {"jnp": np, "F": float, "I": int, "table": self.table}
        result = np.asarray(eval(expression, names))
        return result.shape, result.dtype.kind

    def let(self, expression, exact, like=None):
        shape, kind = self._type_of(like or expression)
        self.values.append(Value(f"v{len(self.lines)}", shape, kind, exact or kind != "f"))
        self.lines.append(f"{self.values[-1].name} = {expression}")
        return self.values[-1]

    def pick(self, kind, exact=False, besides=()):
        """A value, more likely one that nothing has used yet."""
        fitting = [value for value in self.values if kind in (None, value.kind) and (value.exact or not exact)]
        if not fitting:
            return self.convert(self.pick("i"), kind)
        fitting = [value for value in fitting if value not in besides] or fitting
        fresh = [value for value in fitting if value in self.unused]
        return self.choose(fresh if fresh and self.chance(0.6) else fitting)

    def convert(self, value, kind):
        return value if value.kind == kind else self.let(CONVERSIONS[value.kind + kind].format(value.name), True)

    def within(self, value, shape):
        """`value`, or part of it, in a shape that broadcasts to `shape`."""
        while len(value.shape) > len(shape) or any(n not in (1, m) for n, m in zip(value.shape[::-1], shape[::-1])):
            axis = self.random.integers(len(value.shape))
            if value.kind == "f" and not value.exact:
                value = self.let(f"{value.name}.mean({axis})", False)
            elif value.kind == "i" or self.chance(0.6):  # XLA's CPU back end gets some reductions of int8 wrong.
                value = self.let(f"{value.name}[{':, ' * axis}-1]", True)
            else:
                value = self.let(f"{value.name}.{self.choose(['max', 'min'])}({axis})", True)
        return value

    def grow(self, group, only_exact=False):
        template, slots, picked, shape = self.choose(group), {}, [], None
        for slot in sorted(set(re.findall(r"\$([^anh])", template)), key=lambda slot: (slot not in "uv", slot)):
            exact = only_exact or slot in "de" or (group is KINKS and self.differentiable)
            picked.append(value := self.pick(KINDS.get(slot), exact, picked))
            if slot in "uv" and not value.shape:
                value = self.let(f"jnp.stack([{value.name}] * 3)", value.exact)
            if slot in "SNP":
                value = self.within(value, ())
            elif shape is None:
                shape = value.shape
            else:
                value = self.within(value, shape)
            slots[slot] = value
        words = {slot: value.name for slot, value in slots.items()} | {"h": self.choose(self.functions)}
        if shape:
            axis = self.random.integers(len(shape))
            words |= {"a": str(axis), "n": str(shape[axis])}
        expression, _, like = re.sub(r"\$(.)", lambda match: words[match[1]], template).partition(" => ")
        if not like and re.search(r"\b(lax|jax|jf|at)\b", expression):
            like = " + ".join(value.name for slot, value in slots.items() if slot not in "SNP")
        result, _ = self._type_of(like or expression)
        if len(result) <= 3 and 0 < math.prod(result) <= MOST_ENTRIES:
            exact = group in (KINKS, EXACT) and all(value.exact for value in slots.values())
            self.unused = [*(value for value in self.unused if value not in picked), self.let(expression, exact, like)]

    def result(self, kind, shape, groups=()):
        """The name of a value of this shape, where the kind "e" is an exact float.

        The first one of kind "f" has a template from each of `groups`.
        """
        usual = [KINKS, EXACT, EXACT]
        if kind == "f":
            usual += [ARITHMETIC, ARITHMETIC, FUNCTIONS, FUNCTIONS, CONTRACTIONS, ALGEBRA, DRAWS]
            usual.append(CONTROL + NO_GRADIENT * (not self.differentiable))
        groups = [group for group in groups if kind == "f" and group not in self.groups]
        # Compiling takes most of the test's time, so most bodies are short, and so is each result after the first.
        count = self.choose([0, 1] if self.groups else [1] * (14 if self.differentiable else 6) + [2] * 4 + [3, 5])
        groups += [self.choose(usual) for _ in range(count - len(groups))]
        self.groups += groups
        for group in groups:
            self.grow(group, only_exact=kind != "f")
        exact, kind = kind != "f", kind.replace("e", "f")
        ends = [value for value in self.unused if value.exact or not exact] or [self.pick(kind, exact)]
        if exact and self.differentiable and kind == "f":  # Most exact operations have no derivative.
            ends.append(self.values[0])
        self.unused = []
        names = [self.within(self.convert(value, kind), shape).name for value in ends]
        # A power of two keeps the sum of exact floats exact.
        total = f"({' + '.join(names)}) / {2 ** (len(names) - 1).bit_length()}" if len(names) > 1 else names[0]
        joined = {"f": total, "i": " + ".join(names), "b": " ^ ".join(names)}[kind]
        return self.let(f"jnp.broadcast_to({joined}, {shape})", exact).name
