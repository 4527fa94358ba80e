"""Draws a random call for the property test: its source, which runs on jaxfold or on its oracle, and its arguments.

A seed turns some features on by chance, so that a long run meets their combinations; the slow ones are rare. Nothing
here runs JAX. Every float that enters or leaves the source is of the order of 1, whatever its scale inside.
"""

import math
import re
import textwrap
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import random_bodies as bodies
from random_bodies import Body, Chooser, Value
from random_names import dyadic

CALLS = ["fold", "scan", "scatter", *["segment_reduce"] * 2, *["reduce", "accumulate"] * 3]
DERIVATIVES = [()] * 42 + [("gradient",)] * 19 + [("tangent",)] * 7 + [("gradient", "tangent")]

# Sizes lie on both sides of those at which the compiler changes course: the unroll limits, vector widths, warps and
# blocks of steps, the size of a small table, and the points, steps and places at which work is split or sorted.
LENGTHS = [0, 1, 2, 4, 5, 7, 8, 9, 16, 17, 31, 33, 64, 65, 130, 257]
LONG_LENGTHS = [513, 1025, 1025, 4100, 20_003]
ROWS, COLUMNS = [1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 33]
BATCHES, WIDE_BATCHES = [1, 2, 3, 8, 9, 17, 33], [257, 1023, 1031]
TABLES = [(5, 3), (64,), (65,), (65,), (65,), (22, 3), (80,), (100,), (100,), (600,)]
PLACES, MANY_PLACES = [1, 3, 8, 37, 37, 300], [5000, 2**15 + 3]
# Of the elements that all the points read, roughly. The simulator is slow.
MOST_WORK = {False: 2**19, True: 2**13}


class Form(NamedTuple):
    """A reducer and its element, in which `{f}` is a float, `{e}` an exact one, `{i}` an int and `{b}` a boolean."""

    reducer: str
    element: str
    init: str | None = None  # Only a state that is not opaque has one.


# Those that take the same element can be members of one pytree.
FLOAT_REDUCERS = ["R.sum", "R.sum", "R.mean", "R.moments", "R.logsumexp", "TEXTBOOK"]
EXACT_REDUCERS = ["R.max", "R.min", "R.argmin", "R.top_k(3)", "R.prod", "R.count"]
INT_REDUCERS = ["R.sum", "R.prod", "R.min", "R.argmax", "R.count", "R.top_k(2)"]
PAIRS = [Form("R.softmax_mean", "(4 * {f}, {f})"), Form("R.affine", "({f} / 2, {f})", "(1, init)")]
# Large, but equal or far apart, so that their rounding cannot change the weights.
LARGE_LOGIT = "(lambda e: e + lax.stop_gradient(e * gain))({e}.astype(W))"
FORMS = [
    *(Form(name, "{f}") for name in [*FLOAT_REDUCERS[:-1], "R.sum", "R.sum", "R.mean", "R.logsumexp"]),
    *(Form(name, "{e}") for name in EXACT_REDUCERS[:-1]),
    *PAIRS,
    Form("TEXTBOOK", "{f}.astype(W)"),
    *[Form("SHARING", "{e}.astype(W)", "(init, 2)")] * 9,
    Form("R.logsumexp", LARGE_LOGIT),
    Form("R.softmax_mean", f"({LARGE_LOGIT}, {{f}})"),
    Form("R.softmax_mean", "(jnp.where({b}, {f}, -jnp.inf), {f}[..., None] * c.ravel()[:3])"),
]
FORMS_WITHOUT_DERIVATIVES = [
    *(Form(name, "{i}") for name in INT_REDUCERS),
    *[Form("HASH", "{i}", "(1, 7)")] * 2,
    Form("R.max", "{b}"),
    Form("R.prod", "8 * {e}"),
    Form("R.moments", "{e}.astype(W) * 2.0**61"),
]
EPILOGUES = ["r", "bounded(r) * c.max()", "bounded(r) - bounded(r).mean()", "bounded(r)[..., None] * c.ravel()[:3]"]
# How a body brings a float of extreme scale back to the order of 1, and whether that is exact.
NORMALISERS = [
    ("{0} / unit", True),
    ("{0} * (1 / unit)", True),
    ("{0} / lax.stop_gradient(abs({0}).max() + unit)", False),
]
UPDATES = [
    "bins.at[place].add({})",
    "bins.at[place].set((bins[place // 2] + {}) / 2)",
    "bins.at[jnp.stack([place, place // 2])].add({})",
    "lax.dynamic_update_slice(bins, jnp.stack([{}, bins[place] / 2]), (place,))",
]
# What a step may do to the `state` if it only adds. `{0}` and `{1}` are places, `{2}` a scalar and `{3}` a whole row.
ADDITIONS = [
    "state.at[{0}].add({3})",
    "state.at[{0}].add({2}, mode='clip')",
    "state.at[jnp.stack([{0}, {1}])].add({3})",
    "state.at[{0} + {1} * jnp.arange(70)].add({3} / 8)",
    "state.at[{0}].add({3}).at[{1}].add({2})",
    "jnp.where({1} % 2 == 0, state.at[{0}].add({3}), state)",
    "state + jnp.zeros_like(state).at[{0}].add({2})",
    "jf.scatter(state, jnp.stack([{0}, {1}]), jnp.stack([{3}, {3} / 2]), 'add')",
    "jf.fold(lambda state, n: state.at[{0} - n].add({3}), state, jnp.arange(3), where=jnp.arange(3) != {1} % 4)",
]
STACKS = {"x": "xs", "y": "ys", "k": "ks", "row": "rows"}


class Case(Chooser):
    """`source` defines `call` and, with the maps and derivatives around it, `run`. `features` names what was drawn."""

    def __init__(self, seed, small=False):
        super().__init__(np.random.default_rng(seed))
        self.seed, self.small, self.kind = seed, small, self.choose(CALLS)
        self.float = self.choose(["float32"] * 7 + ["float64", "float16", "bfloat16"])
        self.int = self.choose(["int32", "int32", "int8", "uint8", "int16", "uint32"] + ["int64"] * 3 * self.x64)
        self.derivatives = self.choose(DERIVATIVES)
        self.features = [self.kind, self.float, *self.derivatives]
        self.draws, self.options, self.lines, self.after = {}, [], [], "result"
        self._draw_features()
        self._draw_sizes()
        self._draw_inputs()
        self._write(getattr(self, self.kind)())

    @property
    def x64(self):
        return self.float == "float64"

    def feature(self, name, probability):
        self.features += [name] * self.chance(probability)
        return name in self.features

    def _draw_features(self):
        differentiated = bool(self.derivatives)
        eager = self.feature("eager", {("tangent",): 0.3, ("gradient", "tangent"): 0}.get(self.derivatives, 0.02))
        if len(self.derivatives) < 2:  # A second derivative of `lax.scan` loses custom rules.
            self.feature("rules", 0.9 if eager else 0.8 if differentiated else 0.1)
        self.feature("nested", 0.7 if eager else 0.06)
        self.feature("lookup", 0.7 if "gradient" in self.derivatives else 0.12)
        self.feature("extreme", (0.1 if differentiated else 0.3) * (self.float != "float16"))
        self.feature("skipped_nan", 0.85)
        self.feature("real_nan", 0.1 * (not differentiated))
        self.feature("little_memory", 0.2 * ("gradient" in self.derivatives))
        self.feature("loss_scale", 0.5 * ("16" in self.float and self.derivatives == ("gradient",)))
        self.feature("vmap_outside", 0.4 * differentiated)

    def _draw_sizes(self):
        length, batches = (
            self.choose(LENGTHS),
            [self.choose(BATCHES) for _ in range(self.choose([0] * 14 + [1] * 5 + [2]))],
        )
        if self.feature("long", 0.02 if self.derivatives else 0.05):
            length = self.choose(LONG_LENGTHS)
        elif self.feature("wide", 0.02 if self.derivatives else 0.04):
            batches = [self.choose(WIDE_BATCHES)]
        self.table = self.choose(TABLES)
        self.places = self.choose(MANY_PLACES if self.chance(0.08) and not self.small else PLACES)
        sizes = [length, self.choose(ROWS), self.choose(COLUMNS), *batches]
        spared = 0 if "long" in self.features else 3 if "wide" in self.features else None

        def work(length, rows, columns, *batches):
            table = math.prod(self.table) * ("lookup" in self.features) / 4
            places = self.places * (self.kind in ("fold", "scan", "scatter", "segment_reduce"))
            return math.prod(batches) * (length + 1) * max(table, rows * columns * max(1, places / 8))

        while work(*sizes) > MOST_WORK[self.small]:
            number = self.random.integers(len(sizes))
            if number != spared or self.chance(0.05):
                sizes[number] = (sizes[number] + 1) // 2
        self.length, rows, columns, *self.batches = sizes
        self.features += ["vmap"] * bool(batches)
        self.axis = int(self.kind not in ("segment_reduce", "scatter") and self.chance(0.3))
        self.shapes = [(rows,), (columns,), (columns,), (rows, columns)] + [(), ()] * (self.axis == 0)
        self.shape = self.choose(self.shapes)

    def _draw_inputs(self):
        self.inputs = []
        for name, kind in (("x", "f"), ("y", "f"), ("k", "i"), ("c", "f")):
            self.inputs.append(Value(name, self.shape if self.chance(0.75) else self.choose(self.shapes), kind, True))
        for name, shape, kind, _ in [*self.inputs, ("row", self.table, "f", True), ("table", self.table, "f", True)]:
            self.array(STACKS.get(name, name), self.stacked(shape) if name in STACKS else shape, kind)
        self.array("init", self.shape)
        # Powers of two, whose squares overflow or underflow.
        unit = 2.0 ** (self.choose([-73, -73, 70]) * (8 if self.x64 else 1))
        self.draws["unit"] = lambda random: np.asarray(unit, jnp.dtype(self.float))
        self.draws["gain"] = lambda random: np.asarray(10 ** random.uniform(4, 9), "float64" if self.x64 else "float32")

    def stacked(self, shape):
        return (*shape[: self.axis], self.length, *shape[self.axis :])

    def array(self, name, shape, kind="f"):
        if kind == "f":
            self.draws[name] = lambda random: dyadic(random, shape, jnp.dtype(self.float))
        else:
            self.draws[name] = lambda random: np.asarray(random.integers(-99, 99, shape)).astype(self.int)

    def maybe(self, *names):
        """Gives some of these keyword arguments."""
        length, density = self.length, self.choose([0.1, 0.5, 0.9])
        for name in names:
            if not self.feature(name, {"where": 0.65, "predicate": 0.2 * ("where" not in self.draws)}.get(name, 0.3)):
                continue
            if name == "predicate":
                self.options.append("where=lambda element: element[0].ravel()[0] > 0")
            elif name in ("where", "restart"):
                self.draws[name] = lambda random: random.random(length) < density
            elif name in ("start", "stop"):
                self.draws[name] = lambda random: np.int32(random.integers(-2, length + 3))
            else:
                self.options.append(f"{name}=True")
            self.options += [f"{name}={name}"] * (name in self.draws)

    def body(self, *, stateful=False):
        functions, inputs, lines = ["jnp.negative", "jnp.square", "jnp.tanh"], list(self.inputs), []
        if "rules" in self.features:
            functions = ["with_jvp"]
            if "tangent" not in self.derivatives:
                # Under `vmap`, JAX may clip each row's cotangent or their sum.
                functions += ["with_vjp"] + ["clipped"] * 6 * (not self.batches or "vmap_outside" in self.features)
        if "extreme" in self.features:
            for number, value in enumerate(inputs):
                if value.kind == "f":
                    form, exact = self.choose(NORMALISERS[: 2 if number == 0 else None])
                    lines.append(f"{value.name}1 = {form.format(value.name)}")
                    inputs[number] = value._replace(name=f"{value.name}1", exact=exact)
        if stateful:  # The body sees a quarter of the state, so that a step shrinks an error in it.
            inputs.append(Value("s", self.shape, "f", False))
            lines.append("s = state / 4")
        body = Body(self.random, inputs, self.table, functions, bool(self.derivatives))
        body.lines += lines
        return body

    def wanted(self):
        groups = {"extreme": bodies.CONTRACTIONS, "lookup": bodies.LOOKUPS, "nested": bodies.NESTED}
        return [group for name, group in groups.items() if name in self.features]

    def value(self, body, kind="f"):
        return body.result(kind, self.shape, self.wanted())

    def define(self, parameters, body, result):
        """Adds the function `body`, less its dead lines, and returns the arrays whose elements it takes."""
        lines = [f"return {result}"]
        for line in reversed(body.lines):
            lines[:0] = [line] * _mentions(lines, line.split(" = ")[0].split(", ")[0])
        names = [name for name in STACKS if _mentions(lines, name)] or ["x"]
        lines.insert(0, f"{', '.join(names)}, = element")
        self.lines += [f"def body({parameters}):", *(f"    {line}" for line in lines)]
        scaled = lambda name: " * unit" * ("extreme" in self.features and name in "xy")
        return f"({', '.join(STACKS[name] + scaled(name) for name in names)},)"

    def each_result(self, option, parameters, probability, forms):
        if self.after == "result" and self.feature(option, probability):
            self.options.append(f"{option}=lambda {parameters}: jax.tree.map(lambda r: {self.choose(forms)}, result)")

    def form(self):
        if not self.feature("pytree", 0.12 if self.derivatives else 0.35):
            forms = FORMS + FORMS_WITHOUT_DERIVATIVES * (not self.derivatives)
            # Only an element with rounded floats can have the templates that features ask for.
            rounded = [form for form in forms if "{f}" in form.element]
            return self.choose(rounded if self.wanted() and self.chance(0.75) else forms)
        families = [(FLOAT_REDUCERS, "{f}.astype(W)"), (FLOAT_REDUCERS + EXACT_REDUCERS * 2, "{e}.astype(W)")]
        names, element = self.choose(families + [(INT_REDUCERS, "{i}")] * (not self.derivatives))
        first, second = self.choose(names), self.choose(names)
        second += ".on(jnp.negative)" * self.feature("on", 0.4)
        nesting = self.choose(["({}, {})", "({}, {})", "dict(a={}, b=[{}, R.sum])"])
        return Form(nesting.format(first, second), element)

    def reduction(self):
        """The reducer and `xs`, with the options that go with them."""
        if self.kind != "segment_reduce" and self.shape and self.feature("row_mask", 0.15 * (not self.wanted())):
            return self.masked_rows()
        self.maybe("where", "predicate")
        form, body = self.form(), self.body()
        result = re.sub(r"{(.)}", lambda match: self.value(body, match[1]), form.element)
        self.options.append("prologue=body")
        arguments = f"{form.reducer}, {self.define('element', body, result)}"
        if "2.0**61" in form.element:
            self.after = "result[0] / 2.0**61, result[1] / 2.0**122"
        elif self.kind != "segment_reduce" and form.init:
            self.options += [f"init={form.init}"] * self.feature("init", 0.5)
            self.options += ["return_state=True"] * self.feature("return_state", 0.8)
        elif self.kind != "segment_reduce" and "top_k" not in form.reducer and self.feature("resumed", 0.03):
            first = f"jf.reduce({arguments}, axis={self.axis}, prologue=body, stop=3, return_state=True, **KERNEL)"
            self.lines.append(f"_, state = {first}")
            self.options.append("init=state")
            self.features = [name for name in self.features if name != "skipped_nan"]  # That call skips others.
        return arguments

    def masked_rows(self):
        """The shorthand for a mask for each row, which allows no prologue."""
        shape = self.stacked(self.shape)
        for name in ("xs", "ys"):
            self.array(name, shape)
        self.draws["where"] = lambda random: random.random(shape) < 0.6
        self.options.append("where=where")
        if self.chance(0.2):
            return f"{self.choose(PAIRS).reducer}, (xs / 2, ys)"
        names = [self.choose(FLOAT_REDUCERS[:-1] + EXACT_REDUCERS) for _ in range(1 + self.feature("pytree", 0.6))]
        return f"({', '.join(names)}), xs"

    def ids(self):
        count, dtype = self.places, self.choose(["int32", "int32", "int8", "uint16"])
        order = np.sort if self.feature("sorted", 0.4) else np.asarray
        self.draws["ids"] = lambda random: order(random.integers(-1, count + 1, self.length).astype(dtype))

    def stepping(self, *outputs):
        """`init` and `xs` of a fold or scan. Its state may also have bins, of which a step updates a few."""
        body, init = self.body(stateful=True), "init"
        state = f"(state + {self.value(body)}) / 2"
        if self.feature("bins", 0.25):
            self.array("counts", (self.places + 1,))
            place, update = body.result("i", ()), body.within(body.pick("f"), ()).name
            body.lines.insert(0, "state, bins = state")
            body.lines.append(f"place = {place}.astype('int32') % {self.places + 2}")
            state, init = f"({state}, {self.choose(UPDATES).format(update)})", "(init, counts)"
        result = ", ".join([state, *(self.value(body, kind) for kind in outputs)])
        return init, self.define("state, element", body, result)

    def adding(self):
        """`init` and `xs` of a fold whose step only adds to places of its state."""
        self.array("operand", (self.places, *self.shape))
        body = self.body()
        places = [f"({body.result('i', ())}.astype('int32') % {2 * self.places + 3} - {self.places + 1})" for _ in "ab"]
        result = self.choose(ADDITIONS).format(*places, body.within(body.pick("f"), ()).name, self.value(body))
        return "operand", self.define("state, element", body, result)

    def fold(self):
        self.maybe("where", "predicate", "start", "stop", "reverse")
        self.each_result("epilogue", "result", 0.3, EPILOGUES)
        init, xs = self.adding() if self.feature("adding", 0.35 * ("16" not in self.float)) else self.stepping()
        step, axis = "body", self.axis
        if self.feature("length", 0.15 * ("predicate" not in self.features and self.length > 0)):
            self.features = [name for name in self.features if name != "skipped_nan"]
            self.lines.append(f"first = jax.tree.map(lambda xs: jnp.take(xs, 0, {axis}), {xs})")
            self.options.append(f"length={self.length}")
            step, xs, axis = "lambda state, _: body(state, first)", None, 0
        if self.feature("until", 0.7 if xs is None else 0.25):
            # It counts the steps, since rounding must not decide where the fold ends.
            self.draws["limit"] = lambda random: np.int32(random.integers(-1, self.length + 2))
            self.options.append("until=lambda state: state[1] >= limit")
            step, init = f"lambda state, x: (({step})(state[0], x), state[1] + 1)", f"({init}, jnp.int32(0))"
        return f"{step}, {init}, {xs}, axis={axis}"

    def scan(self):
        self.maybe("reverse", "start", "stop")
        return f"body, {', '.join(self.stepping(self.choose('ffib')))}, axis={self.axis}"

    def reduce(self):
        arguments = self.reduction()
        self.maybe("start", "stop")
        self.each_result("epilogue", "result", 0.4, EPILOGUES)
        return f"{arguments}, axis={self.axis}"

    def accumulate(self):
        arguments = self.reduction()
        self.maybe("restart", "reverse", "exclusive", "start", "stop")
        scale = " / unit" * ("extreme" in self.features and re.search(r"\([xy]s", arguments) is not None)
        output = f"bounded(r) * bounded(element[0].ravel()[0]{scale})"
        self.each_result("output", "result, element", 0.12 * ("row_mask" not in self.features), [output])
        return f"{arguments}, axis={self.axis}"

    def segment_reduce(self):
        self.ids()
        arguments = self.reduction()
        self.each_result("epilogue", "result", 0.6, EPILOGUES)
        return f"{arguments}, ids, {self.places}, indices_are_sorted={'sorted' in self.features}"

    def scatter(self):
        self.ids()
        self.maybe("where")
        if not self.feature("named", 0.5):
            self.array("operand", (self.places, *self.shape))
            body = self.body(stateful=True)
            return f"operand, ids, {self.define('state, element', body, f'(state + {self.value(body)}) / 2')}, body"
        name, kind = self.choose(["set", "add", "mul", "min", "max"]), self.choose("f" if self.derivatives else "fi")
        self.array("operand", (self.places, *self.shape), kind)
        self.array("xs", (self.length, *self.shape), kind)
        self.options += ["deterministic=False"] * self.feature(
            "atomic", 0.3 * (name != "set" and "16" not in self.float)
        )
        return f"operand, ids, xs, {name!r}"

    def _write(self, arguments):
        lines = [*self.lines, f"result = jf.{self.kind}({', '.join([arguments, *self.options])}, **KERNEL)"]
        lines.append(f"return {self.after}")
        if "extreme" in self.features and _mentions(lines, "c1"):  # Only the body sees a scaled `c`.
            lines = [re.sub(r"\bc\b", "scaled", line) if "c1 =" in line else line for line in lines]
            lines.insert(0, "scaled = c * unit")
        self.draws = {name: draw for name, draw in self.draws.items() if _mentions(lines, name)}
        self.maps = [self._axes() for _ in self.batches]
        maps = [f"jax.vmap(run, {tuple(axes.values())})" for axes in reversed(self.maps)]

        floats = [n for n, draw in enumerate(self.draws.items()) if self._is_data(*draw)]
        numbers = [n for n in floats if self.chance(0.9 if list(self.draws)[n] == "table" else 0.35)] or floats[:1]
        loss_scale = f", 2.0**-{self.choose([10, 18])}" * ("loss_scale" in self.features)
        derivatives = [f"{name}(run, {numbers}{loss_scale})" for name in self.derivatives if numbers]
        around = derivatives + maps if "vmap_outside" in self.features else maps + derivatives
        call = f"def call({', '.join(self.draws)}):\n" + textwrap.indent("\n".join(lines), "    ")
        self.source = "\nrun = ".join([call, "call", *around])

    def _is_data(self, name, draw):
        return name not in ("unit", "gain") and draw(np.random.default_rng(0)).dtype == jnp.dtype(self.float)

    def _axes(self):
        """For one `vmap`, each argument's axis. Bounds and masks are mapped most often."""
        mapped = [
            name for name in self.draws if self.chance(0.7 if name in ("start", "stop", "where", "limit") else 0.35)
        ]
        mapped = mapped or [self.choose(list(self.draws))]
        return {name: self.choose([0, 0, -1]) if name in mapped else None for name in self.draws}

    def arguments(self, number):
        """One of many sets of arguments for `run`."""
        random, arrays = np.random.default_rng([self.seed, number]), {}
        # At first, each array has a leading dimension for each map, of size 1 where it is shared.
        for name, draw in self.draws.items():
            batch = [1 if axes[name] is None else size for size, axes in zip(self.batches, self.maps)]
            points = np.stack([draw(random) for _ in range(math.prod(batch))])
            in_order = name in ("start", "stop") and number % 2 == self.seed % 2
            arrays[name] = (np.sort(points) if in_order else points).reshape((*batch, *points.shape[1:]))
        self._plant(arrays, random)
        for name in arrays:
            for depth, axes in reversed(list(enumerate(self.maps))):
                if axes[name] is None:
                    arrays[name] = arrays[name].squeeze(depth)
                elif axes[name] == -1:
                    arrays[name] = np.moveaxis(arrays[name], depth, -1)
        return [np.asarray(array, order="C") for array in arrays.values()]

    def _plant(self, arrays, random):
        """Puts NaN or infinity into the elements that every point skips, and perhaps a NaN into any one."""
        positions, ids, depth = np.arange(self.length), arrays.get("ids", np.zeros(1)), len(self.batches)
        start, stop = (np.asarray(arrays.get(name, end))[..., None] for name, end in (("start", 0), ("stop", np.inf)))
        kept = (start <= positions) & (positions < stop) & (ids >= 0) & (ids.astype(int) < self.places)
        for name in STACKS.values():
            if name not in arrays or arrays[name].dtype != jnp.dtype(self.float) or not self.length:
                continue
            array = np.moveaxis(arrays[name], depth + self.axis, depth)
            where = arrays.get("where", np.ones(1, bool))
            where = np.moveaxis(where, depth + self.axis, depth) if "row_mask" in self.features else where
            padded = lambda mask, array=array: mask.reshape(
                (1,) * (depth + 1 - mask.ndim) + mask.shape + (1,) * (array.ndim - max(mask.ndim, depth + 1))
            )
            read = padded(kept) & padded(where)
            read = read.any(tuple(n for n in range(depth) if array.shape[n] == 1), keepdims=True)
            if "skipped_nan" in self.features:
                array[np.broadcast_to(~read, array.shape)] = random.choice([np.nan, np.nan, np.inf, -np.inf])
            if "real_nan" in self.features:
                array[tuple(random.integers(array.shape))] = np.nan


def _mentions(lines, name):
    """Whether the variable occurs, other than as a keyword or an attribute."""
    return any(re.search(rf"(?<![.\w]){name}\b(?!=)", line) for line in lines)
