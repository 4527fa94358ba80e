"""Draws a random plain-JAX function for the property test of `jf.fuse`: its source and its arguments.

Each makes a large array `s` from small ones, works on it, and reduces, scatters or scans it. The sizes `N`, `M` and `D`
differ, so an array's shape tells whether it is one of the large ones.
"""

import random
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from random_names import custom_rules

KINDS = ["reduction", "dependent", "scatter", "masked", "scan", "cumulative"]
DTYPES = [*["float32"] * 7, "float64", "bfloat16", "float16"]
# What the function is put through after `fuse`. "fuse_of_gradient" is the other way round.
OUTSIDE = [*["gradient"] * 6, *["plain"] * 2, "tangent", "batched", "batched_gradient", "checkpointed_gradient"]
OUTSIDE += ["eager", "fuse_of_gradient", "second_order"]
INSIDE = {
    "jit": "jax.jit(work)(x, y)",
    "checkpoint": "jax.checkpoint(work)(x, y)",
    "vmap": "jax.vmap(work, (0, None))(jnp.stack([x, -x]), y)",
    "cond": "lax.cond(ids[0] < 10**6, work, lambda *a: jax.tree.map(jnp.zeros_like, jax.eval_shape(work, *a)), x, y)",
    "map": "lax.map(lambda x: work(x, y), jnp.stack([x, -x]))",
    "jvp": "jax.jvp(lambda x: work(x, y), (x,), (x[::-1],))[0]",
    "shard_map": "jax.shard_map(lambda x: jax.tree.map(lambda a: a[None], work(x[0], y)), **MESH)(jnp.stack([x, -x]))",
    "constraint": "work(lax.with_sharding_constraint(x, WHOLE), y)",
}

# With small integers for data, the "exact" choices round nothing, so every implementation sees the same ties.
# `x` is [N, D], `y` is [M, D], `v` is [M, 3], `a` is [N], `b` is [M] and `w` is [D, D].
EXACT_PAIRS = [
    "x @ y.T",
    "jnp.einsum('md,nd->nm', y, x) * 0.5",
    "-((x[:, None] - y[None]) ** 2).sum(-1) / 4",
    "a[:, None] * b",
    "(x[:, None] * y).max(-1)",
    "jax.vmap(lambda p: jax.vmap(lambda q: p @ q)(y))(x) / 2",
    "(y @ x.T).T - a[:, None]",
]
PAIRS = ["jnp.tanh(x @ w) @ y.T", "jnp.sqrt(((x[:, None] - y) ** 2).sum(-1) + 1)", "jnp.sin(a[:, None] - b) * 2"]
EXACT_WORK = ["s + {row}", "s * 0.5 - {column}", "-s", "s * scale", "jnp.where({column} > 0, s, 1 - s)"]
WORK = ["jnp.tanh(s) * 2", "jax.nn.gelu(s)", "s / (1 + s * s) + s / 2", "jax.nn.softplus(s)", "s * jnp.cos({row})"]
WORK += ["s + lax.stop_gradient(jnp.sin(s))", "(s.astype(W) / 3).astype(s.dtype)"]
RULES = ["with_jvp(s / 2)", "with_vjp(s / 2)", "clipped(s)", "s + clipped({row})", "s * with_vjp({column} / 2)"]
RANDOM = [
    "jnp.where(jax.random.bernoulli(key, np.float32(0.8), s.shape), s / 0.8, 0)",
    "s + jax.random.uniform(key, s.shape, np.float32).astype(s.dtype)",
    "s * jax.random.bernoulli(jax.random.fold_in(key, 1), np.float32(0.7), s.shape[1:])",
]

SUMS = ["s.sum({axis})", "s.mean({axis})", "s @ v", "a @ s", "(s * s).sum()", "jnp.einsum('nm,mk,n->k', s, v, a)"]
SUMS += [
    "(s[..., None] * v).sum(1)",
    "s.sum(0), s.sum(1)",
    "(1 + jnp.tanh(s).astype(W) / 16).prod({axis})",
    "s[1:].sum({axis})",
]
RANKS = ["s.max({axis})", "s.min({axis})", "s.argmin({axis})", "s.argmax({axis})", "tuple(lax.top_k(s, 3))", "s.max()"]
RANKS += ["(s > 1).sum({axis})", "(s > 2).any({axis})", "v[s.argmin(1)]", "s.min(1), s.argmin(1)"]
DEPENDENT = [
    "jax.nn.softmax(s) @ v",
    "a @ jax.nn.softmax(s, 0)",
    "jax.nn.logsumexp(s, {axis})",
    "jax.nn.logsumexp(s, 1) - jnp.take_along_axis(s, labels[:, None], 1)[:, 0]",
    "-(jax.nn.log_softmax(s) * jax.nn.one_hot(labels, M, dtype=s.dtype)).sum(1)",
    "(jax.nn.softmax(s) * (jax.nn.log_softmax(s) - jax.nn.log_softmax(s * b))).sum(1)",
    "s.mean({axis}), s.var({axis})",
    "((s - s.mean(1, keepdims=True)) * lax.rsqrt(s.var(1, keepdims=True) + 1)) @ v",
    "(lambda e: e / e.sum(1, keepdims=True))(jax.nn.sigmoid(s) + 0.1) @ v",
    "(lambda e: e @ v / e.sum(1)[:, None])(jnp.exp(s - lax.stop_gradient(s.max(1))[:, None]))",
    "jnp.tanh(s - s.mean(1)[:, None]).sum(0)",
]
# `i` and `j` are the positions along the two axes. Some masks leave rows with nothing.
MASKS = ["j <= i", "j < i", "abs(i - j) <= 3", "j < lengths[:, None]", "(j <= i + 2) & (j > i - 5)", "j >= 2 * i"]
MASKS += ["jnp.tri(N, M, 1, dtype=bool)", "(i + j) % 3 > 0", "(j <= i) | (j < 2)", "~(j > lengths[0])", "j > M"]
MASKED = [
    *(
        f"{reduction.format(f'jnp.where(mask, s, {value})')}"
        for value in ["-jnp.inf", "jnp.finfo(s.dtype).min", "-0.7 * jnp.finfo(s.dtype).max", "-1e4", "-3.0"]
        for reduction in ["jax.nn.softmax({}) @ v", "jax.nn.logsumexp({}, 1)"]
    ),
    "jax.nn.softmax(s, where=mask) @ v",
    "jax.nn.softmax(s + jnp.where(mask, 0, -jnp.inf).astype(s.dtype)) @ v",
    "jnp.where(mask, s, 0) @ v",
    "jnp.where(mask, s, 0.5).sum({axis})",
    "jnp.where(~mask, 0, s).sum({axis})",
    "(s * mask).sum({axis})",
    "s.sum({axis}, where=mask)",
]
MASKED_RANKS = ["jnp.where(mask, s, -jnp.inf).max({axis})", "jnp.where(mask, s, jnp.inf).argmin({axis})"]
MASKED_RANKS += ["jnp.where(mask, s, 0).max(1)", "tuple(lax.top_k(jnp.where(mask, s, -jnp.inf), 3))"]

# M edges between N nodes. `ids` lie in [-N, N), and `wild` ones also outside.
EXACT_MESSAGES = [
    "x[ids]",
    "x[ids] * b[:, None]",
    "x[ids] - x[others] + y",
    "x.at[wild].get(mode='fill', fill_value=2) * y",
    "jnp.take(x, wild, 0, mode='clip') + a[others, None]",
    "x[ids] * (x[ids] * x[others]).sum(1, keepdims=True) / 4",
    "a[ids, None] * y",
]
MESSAGES = [
    "jnp.tanh(x[ids] @ w + y)",
    "jnp.tanh(x @ w)[ids] * y",
    "jax.nn.softmax(x[ids] + y)",
    "jnp.take(x, wild, 0)",
]
MESSAGES += ["jnp.concatenate([x[ids], y], 1) @ jnp.concatenate([w, w.T])"]
KEYS = ["others", "wild", "wild", "(ids * 3 + others) % (N + 2) - 1", "jnp.where(b > 0, others, N)", "wild[::-1]"]
KEYS += ["others.astype(np.uint8)", "wild.astype(np.int8)", "lengths[ids] % N"]
MODES = ["", "", ", mode='drop'", ", mode='clip'", ", mode='fill', wrap_negative_indices=False"]
ADDING = [
    "jax.ops.segment_sum(s, {key}, N)",
    "jax.ops.segment_sum(s, {key}, N + 5, mode='clip')",
    "jax.ops.segment_sum(s, jnp.sort({key}), N, indices_are_sorted=True)",
    "jax.ops.segment_sum(s.sum(1), {key}, 3)",
    "x.at[{key}].add(s{mode})",
    "x.at[{key}].subtract(s{mode})",
    "x.T.at[:, {key}].add(s.T{mode})",
    "x.at[{key}, 1:].add(s[:, 1:]{mode})",
    "x.at[{key}, ids % D].add(s.sum(1){mode})",
    "a.at[({key}[:, None] + np.arange(D, dtype=np.int8)).astype(np.int32)].add(s{mode})",
    "jax.ops.segment_sum(s, {key}, N), jax.ops.segment_sum(s * s, ids, N)",
    "jax.ops.segment_sum(s * jax.ops.segment_sum(s, others, N)[others] / 4, {key}, N)",
]
CHOOSING = ["jax.ops.segment_max(s, {key}, N)", "jax.ops.segment_min(s, {key}, N)", "x.at[{key}].max(s{mode})"]
CHOOSING += ["x.at[{key}].min(s{mode})", "jax.ops.segment_max(s, jnp.sort({key}), N, indices_are_sorted=True)"]
CHOOSING += ["jax.ops.segment_sum((s > 0).astype(np.int32), {key}, N)"]

# The state `h` is [N, D], and `e` a row of `y`.
STEPS = ["h * 0.5 + e", "jnp.tanh(h @ w + e)", "h * jax.nn.sigmoid(x + e)", "jnp.roll(h, 1, 0) / 2 + e"]
STEPS += ["h.at[ids[0]].add(e) / 2", "lax.cond(e[0] > 0, lambda: h / 2 + x, lambda: jnp.sin(h))"]
STEPS += ["h - h.mean(1, keepdims=True) * e / 4"]
SCANS = [
    "lax.scan(lambda h, e: (step(h, e), None), x, y{reverse})[0]",
    "lax.scan(lambda h, e: (step(h, e), h.sum(1)), x, y{reverse}, unroll=2)",
    "lax.scan(lambda c, e: ((step(c[0], e), c[1] + 1), c[0][0] * c[1] / M), (x, 0), y{reverse})",
    "lax.scan(lambda c, e: ((step(c[0], e), c[1] * 0.5 + 1), c[1]), (x, 0.0), y{reverse})",
    "lax.scan(lambda h, _: (step(h, y[0]),) * 2, x, length=5)",
    "lax.fori_loop(1, M, lambda n, h: step(h, y[n]), x)",
    "lax.fori_loop(0, 3, lambda n, h: lax.scan(lambda h, e: (step(h, e), None), h, y)[0], x)",
]
RUNNING = ["jnp.cumsum(s, {axis})", "lax.cumsum(s, {axis}{reverse})", "lax.cumlogsumexp(s, {axis}{reverse})"]
RUNNING += ["lax.cumprod(1 + jnp.tanh(s) / 8, {axis}{reverse})"]
RUNNING_RANKS = ["lax.cummax(s, {axis}{reverse})", "lax.cummin(s, {axis}{reverse})", "jnp.cumsum(s > 0, {axis})"]
RUNNING_RANKS += ["jnp.cumprod(jnp.sign(s), {axis})"]
AFTERWARDS = ["r", "r - s", "jnp.tanh(r / 8) * b", "r * a[:, None], r", "(r * s).sum(1)", "r[:, -1] + r[:, 0]"]
AFTERWARDS += ["jnp.sin(r).mean(0)", "r[3], r.sum(1)"]


class Program:
    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        pick = self._random.choice
        self.kind, self.dtype, self.outside = KINDS[seed % len(KINDS)], pick(DTYPES), pick(OUTSIDE)
        self.sizes = dict(N=pick([10, 19, 37, 70]), M=pick([12, 23, 41, 67, 131]), D=pick([4, 5, 8, 17]))
        self.features = [self.kind, self.dtype, self.outside]
        # In 16 bits, rounding would make ties that another order of operations does not.
        self.is_exact = self._has("ties", 0.25)
        self.may_rank = self.is_exact or self.dtype in ("float32", "float64")
        if self.is_exact and self.dtype == "bfloat16":
            self.sizes["D"] = 4
        self.inside = pick(list(INSIDE)) if self._random.random() < 0.45 else None
        lines = getattr(self, f"_{self.kind}")()
        if self.kind != "scan" and self._has("returned", 0.08):
            lines.append("result = result, s")
        inside = self.inside
        if inside == "jvp" and any(rule in "".join(lines) for rule in ("with_vjp", "clipped")):
            inside = "jit"
        self.features += [f"in_{inside}"] * bool(inside)
        self.source = (
            "def program(x, y, v, a, b, w, ids, others, wild, labels, lengths, key, scale=0.5):\n"
            "    def work(x, y):\n"
            + textwrap.indent("\n".join([*lines, "return result"]), " " * 8)
            + f"\n    return {INSIDE.get(inside, 'work(x, y)')}\n"
        )

    @property
    def may_stay(self):
        """Whether something needs the large array whole, or the contract lets it stay."""
        n, m, d = self.sizes.values()
        is_small = m <= n if self.kind == "scatter" else self.kind != "scan" and min(n, m) < 2 * d
        # A backward rule must get its cotangent from one loop, and these programs may need several.
        has_rule = "with_vjp(s" in self.source or "clipped(s" in self.source
        is_split = has_rule and (
            self.kind in ("dependent", "cumulative") or self.source.count("(s") > 2 or "s.sum(0), " in self.source
        )
        keeps_states = ".prod(" in self.source  # For its gradient, in windows once they are large.
        return (
            is_small
            or is_split
            or keeps_states
            or not {"returned", "effect", "fuse_of_gradient"}.isdisjoint(self.features)
        )

    def _has(self, feature, chance):
        found = self._random.random() < chance
        self.features += [feature] * found
        return found

    def _one(self, always, *, inexact=(), ranking=()):
        """One of these forms, with its blanks filled in."""
        pick = self._random.choice
        ranks = ranking and self.may_rank and self._random.random() < (0.8 if self.is_exact else 0.35)
        form = pick(ranking if ranks else [*always, *inexact * (not self.is_exact)] if inexact else always)
        row, column = {"scatter": ("b[:, None]", "w[0]"), "scan": ("a[:, None]", "e")}.get(
            self.kind, ("a[:, None]", "b")
        )
        blanks = dict(axis=pick([0, 1, 1]), key=pick(KEYS), mode=pick(MODES), reverse=pick(["", ", reverse=True"]))
        return form.format(row=row, column=column, **blanks)

    def _worked_on(self, first):
        """Lines that make `s` and change it."""
        count = self._random.choice([0, 1, 1, 2])
        forms = [first, *(self._one(EXACT_WORK, inexact=WORK) for _ in range(count))]
        # In a scan, JAX itself loses a `custom_jvp` rule after the first derivative.
        is_lost = self.outside == "second_order" and (self.kind == "scan" or self.inside == "map")
        if not self.is_exact and not is_lost and self._has("rule", 0.2):
            forward_mode = self.outside in ("tangent", "second_order")
            forms.append(self._one(RULES[:1] if forward_mode else RULES))
        if not self.is_exact and self._has("random", 0.15):
            forms.append(self._one(RANDOM))
        lines = [f"s = {form}" for form in forms]
        if self._has("effect", 0.08):
            lines.append(f"jax.debug.callback(seen.append, {self._random.choice(['s[0, 0]', 'a[0]'])})")
        return lines

    def _pairs(self):
        return self._worked_on(self._one(EXACT_PAIRS, inexact=PAIRS))

    def _reduction(self):
        return [*self._pairs(), f"result = {self._one(SUMS, ranking=RANKS)}"]

    def _dependent(self):
        return [*self._pairs(), f"result = {self._one(DEPENDENT)}"]

    def _masked(self):
        mask = ["i, j = jnp.arange(N)[:, None], jnp.arange(M)", f"mask = jnp.broadcast_to({self._one(MASKS)}, (N, M))"]
        return [*self._pairs(), *mask, f"result = {self._one(MASKED, ranking=MASKED_RANKS)}"]

    def _scatter(self):
        lines = self._worked_on(self._one(EXACT_MESSAGES, inexact=MESSAGES))
        return [*lines, f"result = {self._one(ADDING, ranking=CHOOSING)}"]

    def _scan(self):
        step = [*self._worked_on(self._one(STEPS)), "return jnp.tanh(s / 4)"]
        return ["def step(h, e):", *(f"    {line}" for line in step), f"result = {self._one(SCANS)}"]

    def _cumulative(self):
        running = self._one(RUNNING, ranking=RUNNING_RANKS)
        # How JAX shares the gradient of a running maximum among ties depends on its grouping.
        running = f"lax.stop_gradient({running})" if self.is_exact and "lax.cumm" in running else running
        return [*self._pairs(), f"r = {running}", f"result = {self._one(AFTERWARDS)}"]

    def arguments(self):
        """The floats, then the rest."""
        draw, (n, m, d) = np.random.default_rng(self.seed), self.sizes.values()
        shapes = (n, d), (m, d), (m, 3), (n,), (m,), (d, d)
        scales = d**-0.25, d**-0.25, 1, 1, 1, d**-0.5
        exact = lambda shape, scale: draw.integers(-2, 3, shape) * (1 if len(shape) == 1 else 0.5)
        rounded = lambda shape, scale: draw.standard_normal(shape) * scale
        floats = [
            (exact if self.is_exact else rounded)(*pair).astype(jnp.dtype(self.dtype)) for pair in zip(shapes, scales)
        ]
        ranges = (-n, n, m), (0, n, m), (-n - 4, n + 4, m), (-m, m, n), (0, m + 2, n)
        return floats, [*(draw.integers(*each).astype(np.int32) for each in ranges), jax.random.key(self.seed)]

    def defined(self, seen):
        """The function. Its effect appends to `seen`."""
        mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
        shards = dict(mesh=mesh, in_specs=P("devices"), out_specs=P("devices"), check_vma=False)
        names = dict(jax=jax, jnp=jnp, lax=lax, np=np, seen=seen, W=jnp.promote_types(self.dtype, "float32"))
        names |= dict(MESH=shards, WHOLE=jax.NamedSharding(mesh, P())) | self.sizes | custom_rules(0.5)
        exec(compile(self.source, f"<program {self.seed}>", "exec"), names)
        return names["program"]
