"""Random calls give the same results as kernels and as plain XLA.

JAXFOLD_PROPERTY_CASES sets how many seeds run, and JAXFOLD_PROPERTY_FIRST the first of them.
"""

import functools
import os
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import wide
from random_bodies import NAMES, Body, dyadic
from test_reduce import HASH, TEXTBOOK

FIRST = int(os.environ.get("JAXFOLD_PROPERTY_FIRST", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("JAXFOLD_PROPERTY_CASES", "24")))
CALLS = ["fold", "scan", "reduce", "accumulate", "segment_reduce", "scatter"]
TOLERANCES = {"float64": 1e-10, "float32": 5e-5, "float16": 5e-3, "bfloat16": 4e-2}

# A reducer, the kind of value that it takes, and its element in terms of two such values.
REDUCERS = [
    *((f"jf.reducers.{name}", "f", "{}") for name in ("sum", "mean", "moments", "logsumexp")),
    *((f"jf.reducers.{name}", "i", "{}") for name in ("sum", "prod", "min", "argmax", "count", "top_k(3)")),
    ("(jf.reducers.max, jf.reducers.argmin)", "i", "({} % 16).astype(F) / 16"),
    ("jf.reducers.max", "b", "{}"),
    ("jf.reducers.softmax_mean", "f", "(2 * {}, {})"),
    ("jf.reducers.affine", "f", "({} / 2, {})"),
    ("TEXTBOOK", "f", "{}.astype(jnp.promote_types(F, 'float32'))"),
    ("HASH", "i", "{}"),
]


class Case:
    """The source of one function `call`, and how to draw each of its arguments."""

    def __init__(self, random, kind, dtype):
        self.random, self.float = random, dtype
        self.int = self.choose(
            ["int32", "int32", "int8", "uint8", "int16", "uint32", *["int64"] * 3 * (dtype == "float64")]
        )
        self.dtypes = {"F": getattr(jnp, self.float), "I": getattr(jnp, self.int)}
        self.differentiate = self.float in ("float32", "float64") and self.chance(0.25)
        self.length = self.choose([0, 1, 2, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 130, 257])
        self.draws, self.options = {}, []

        rows, columns = self.choose([1, 2, 3, 4, 7]), self.choose([1, 2, 3, 8, 9, 17, 33])
        batches = [[2, 5, 8, 17, 33], [1, 2, 3, 9]][: self.choose([0, 1, 1, 2])]
        # Now and then one axis is long enough to be split, or to need no help from the others.
        if self.chance(0.12):
            self.length, rows, columns, batches = self.choose([1025, 9001, 40_003]), min(rows, 2), min(columns, 9), []
            batches += [[2, 3]] * self.chance(0.4)
        elif self.chance(0.08):
            self.length, rows, columns, batches = min(self.length, 17), min(rows, 3), min(columns, 9), [[1031]]
        self.growth = max(1, self.length**0.5 / 16)  # Of rounding errors.
        self.axis = int(kind not in ("segment_reduce", "scatter") and self.chance(0.4))
        shapes = [(rows,), (columns,), (columns,), (rows, columns)] + [(), ()] * (self.axis == 0)
        self.shape = self.choose(shapes)
        self.inputs = {}
        for name, dtype in (("x", self.float), ("y", self.float), ("k", self.int)):
            shape = self.choose([self.shape, self.choose(shapes)])
            self.array(f"{name}s", (*shape[: self.axis], self.length, *shape[self.axis :]), dtype)
            self.inputs[name] = jax.ShapeDtypeStruct(shape, dtype), True
        for name, shape in (("c", self.choose(shapes)), ("table", (5, 3))):
            self.inputs[name] = self.array(name, shape, self.float), True

        functions, arguments = getattr(self, kind)()
        options = ", ".join([arguments, *self.options, "implementation=implementation"])
        lines = textwrap.indent(f"{functions}\nreturn jf.{kind}({options})", "    ")
        self.source = f"def call(implementation, {', '.join(self.draws)}):\n{lines}"
        self.maps = []
        for sizes in batches:
            mapped = [self.chance(0.4) for _ in self.draws]
            mapped[random.integers(len(mapped))] = True
            axes = [self.choose([0, 0, -1]) if is_mapped else None for is_mapped in mapped]
            self.maps.append((self.choose(sizes), axes))

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def array(self, name, shape, dtype):
        if dtype == self.float:
            self.draws[name] = lambda: dyadic(self.random, shape, jnp.dtype(dtype))
        else:
            self.draws[name] = lambda: np.asarray(self.random.integers(-99, 99, shape)).astype(dtype)
        return jax.ShapeDtypeStruct(shape, dtype)

    def maybe(self, *names):
        """Gives some of these keyword arguments."""
        random, length, density = self.random, self.length, self.choose([0.1, 0.5, 0.9])
        for name in filter(lambda _: self.chance(0.35), names):
            if name in ("reverse", "exclusive", "deterministic"):
                self.options.append(f"{name}={name != 'deterministic'}")
            elif name == "predicate" and "where" not in self.draws:
                self.options.append("where=lambda element: element[0].max() > element[1].min()")
            elif name in ("where", "restart"):
                self.draws[name] = lambda: random.random(length) < density
            elif name in ("start", "stop"):
                self.draws[name] = lambda: np.int32(random.integers(-2, length + 3))
            self.options += [f"{name}={name}"] * (name in self.draws)

    def body(self, *, stateful=False):
        # The body sees a quarter of the state, so that a step shrinks an error in it.
        state = {"s": (jax.ShapeDtypeStruct(self.shape, self.float), False)} if stateful else {}
        return Body(self.random, self.dtypes, self.inputs | state, self.differentiate)

    def function(self, parameters, body, result):
        lines = ["x, y, k = element", *["s = state / 4"] * ("state" in parameters), *body.lines, f"return {result}"]
        return f"def body({parameters}):\n" + textwrap.indent("\n".join(lines), "    ")

    def epilogue(self):
        if self.chance(0.4):
            form = self.choose(
                [
                    "jnp.tanh(1.0 * r) * c.max()",
                    "jnp.tanh(1.0 * r) - jnp.tanh(1.0 * r).mean()",
                    "jnp.tanh(1.0 * r)[..., None] * table[0]",
                ]
            )
            self.options.append(f"epilogue=lambda result: jax.tree.map(lambda r: {form}, result)")

    def reducer(self):
        (name, kind, element), body = self.choose(REDUCERS), self.body()
        self.growth = max(self.length, 1) ** 0.5 if name.endswith(".sum") else self.growth
        self.options.append("prologue=body")
        result = element.format(*(body.result(kind, self.shape) for _ in range(element.count("{}"))))
        return self.function("element", body, result), f"{name}, (xs, ys, ks)"

    def ids(self, count):
        is_sorted, dtype = self.chance(0.4), self.choose(["int32", "int32", "int8", "uint16"])
        order = np.sort if is_sorted else np.asarray
        self.draws["ids"] = lambda: order(self.random.integers(-1, count + 1, self.length).astype(dtype))
        return is_sorted

    def fold(self):
        self.array("init", self.shape, self.float)
        self.options.append(f"axis={self.axis}")
        self.maybe("where", "predicate", "start", "stop", "reverse")
        self.epilogue()
        body = self.body(stateful=True)
        result = f"(state + {body.result('f', self.shape)}) / 2"
        return self.function("state, element", body, result), "body, init, (xs, ys, ks)"

    def scan(self):
        self.array("init", self.shape, self.float)
        self.options.append(f"axis={self.axis}")
        self.maybe("reverse")
        body = self.body(stateful=True)
        result = f"(state + {body.result('f', self.shape)}) / 2, {body.result(self.choose('ffib'), self.shape)}"
        return self.function("state, element", body, result), "body, init, (xs, ys, ks)"

    def reduce(self):
        self.options.append(f"axis={self.axis}")
        self.maybe("where", "predicate", "start", "stop")
        self.epilogue()
        return self.reducer()

    def accumulate(self):
        self.options.append(f"axis={self.axis}")
        self.maybe("where", "predicate", "restart", "reverse", "exclusive")
        if self.chance(0.3):
            self.options.append(
                "output=lambda result, x: jax.tree.map(lambda r: jnp.tanh(1.0 * r) * x[0].max(), result)"
            )
        return self.reducer()

    def segment_reduce(self):
        count = self.choose([1, 3, 8, 37])
        self.options.append(f"indices_are_sorted={self.ids(count)}")
        self.maybe("where", "predicate")
        self.epilogue()
        functions, arguments = self.reducer()
        return functions, f"{arguments}, ids, {count}"

    def scatter(self):
        count = self.choose([1, 3, 8, 37])
        self.ids(count)
        self.maybe("where")
        if self.chance(0.4):
            name, dtype = self.choose(["set", "add", "min", "max"]), self.choose([self.float, self.int])
            self.array("operand", (count, *self.shape), dtype)
            self.array("updates", (self.length, *self.shape), dtype)
            self.maybe(*["deterministic"] * (name != "set" and "16" not in dtype))
            return "", f"operand, ids, updates, {name!r}"
        self.array("operand", (count, *self.shape), self.float)
        body = self.body(stateful=True)
        result = f"(state + {body.result('f', self.shape)}) / 2"
        return self.function("state, element", body, result), "operand, ids, (xs, ys, ks), body"

    def arguments(self):
        def draw(number, function, maps):
            if not maps:
                return function()
            size, axes = maps[-1]
            if axes[number] is None:
                return draw(number, function, maps[:-1])
            return np.stack([draw(number, function, maps[:-1]) for _ in range(size)], axes[number])

        return [draw(number, function, self.maps) for number, function in enumerate(self.draws.values())]

    def run(self, implementation, *arguments):
        names = NAMES | self.dtypes | {"HASH": HASH, "TEXTBOOK": TEXTBOOK}
        exec(self.source, names)
        call = functools.partial(names["call"], implementation)
        for _, axes in self.maps:
            call = jax.vmap(call, tuple(axes))
        if not self.differentiate:
            return call(*arguments)

        def with_loss(*arguments):
            result = call(*arguments)
            floats = [leaf for leaf in jax.tree.leaves(result) if jnp.issubdtype(leaf.dtype, jnp.floating)]
            return sum((jnp.tanh(leaf / 8 + 0.5).sum() for leaf in floats), jnp.zeros(())), result

        floats = [number for number, argument in enumerate(arguments) if argument.dtype == self.float]
        return jax.grad(with_loss, floats, has_aux=True)(*arguments)


def assert_agree(actual, expected, tolerance):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = wide((got, wanted))
        if wanted.dtype.kind == "f":
            scale = abs(wanted).max(where=np.isfinite(wanted), initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_agree_with_xla(seed):
    random = np.random.default_rng(seed)
    dtype = str(random.choice(["float32"] * 5 + ["float64", "float16", "bfloat16"]))
    with jax.enable_x64(dtype == "float64"):
        case = Case(random, CALLS[seed % len(CALLS)], dtype)
        arguments = case.arguments()
        print(f"JAXFOLD_PROPERTY_FIRST={seed}: F={case.float}, I={case.int}, gradients={case.differentiate}")
        print(*(f"{name}: {a.dtype}{list(a.shape)}" for name, a in zip(case.draws, arguments)), sep=", ")
        print(*(f"vmap(in_axes={axes})" for _, axes in case.maps), case.source, sep="\n")
        run = jax.jit(case.run, static_argnums=0)
        assert_agree(run("kernel", *arguments), run("xla", *arguments), TOLERANCES[case.float] * case.growth)
