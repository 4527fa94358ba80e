"""Misuse raises ValueError or TypeError while tracing, and the message names the argument."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfold as jf
from jaxfold import reducers

pytestmark = pytest.mark.cpu_only

X, IDS, HEADS = np.ones((4, 3), np.float32), np.arange(4), np.ones((2, 5, 4, 8), np.float32)
flags = lambda *shape: np.ones(shape, bool)

# For each function: valid arguments, then changes to them with the error and the words that it must hold.
MISUSES = {
    jf.fold: (
        dict(step=jnp.add, init=X[0], xs=X),
        (dict(step=3), TypeError, "step"),
        (dict(step=lambda s, x: (s, s)), TypeError, "step.*structure"),
        (dict(step=lambda s, x: s[:2]), TypeError, r"step.*float32\[3\].*float32\[2\]"),
        (dict(init=np.zeros(3, np.int32)), TypeError, "step.*int32.*init"),
        (dict(init="zero"), TypeError, "init"),
        (dict(xs=()), ValueError, "xs"),
        (dict(xs=(X, X.T)), ValueError, "xs.*equal sizes"),
        (dict(xs=1.0), ValueError, "axis"),
        (dict(axis=2), ValueError, "axis"),
        (dict(axis=0.0), TypeError, "axis"),
        (dict(axis=(0, -2)), ValueError, "axis.*twice"),
        (dict(xs=(X, IDS), axis=-1), ValueError, "axis.*rank"),
        (dict(xs=(X, IDS), axis=None), ValueError, "axis.*rank"),
        (dict(where=IDS), TypeError, "where.*boolean"),
        (dict(where=flags(4, 3)), ValueError, "where.*vmap"),
        (dict(where=lambda x: x > 0), ValueError, "where.*vmap"),
        (dict(where=lambda x: x[0]), TypeError, "where.*boolean"),
        (dict(start=0.5), TypeError, "start"),
        (dict(stop=IDS), ValueError, "stop.*vmap"),
        (dict(reverse="yes"), TypeError, "reverse"),
        (dict(epilogue="relu"), TypeError, "epilogue"),
        (dict(implementation="cudnn"), ValueError, "implementation"),
    ),
    jf.scan: (
        dict(f=lambda c, x: (c, x), init=0.0, xs=X),
        (dict(f=lambda c, x: c), TypeError, "f must return a pair"),
        (dict(f=lambda c, x: (x, x)), TypeError, "f must keep"),
        (dict(f=lambda c, x: (c, c), axis=1), ValueError, "axis"),
        (dict(xs=None), ValueError, "length"),
        (dict(length=5), ValueError, "length"),
        (dict(axis=(0, 1)), TypeError, "axis"),
        (dict(unroll=-1), ValueError, "unroll"),
    ),
    jf.reduce: (
        dict(reducer=reducers.sum, xs=X),
        (dict(reducer=jnp.add), TypeError, "reducer"),
        (dict(reducer=reducers.top_k), TypeError, "reducer"),
        (dict(reducer=jf.Reducer(jnp.add, (0, 0))), TypeError, "identity"),
        (dict(reducer=jf.Reducer(jnp.add, np.zeros(2))), ValueError, "identity"),
        (dict(reducer=jf.Reducer(jnp.dot, 0)), TypeError, "combine"),
        (dict(reducer=reducers.affine), TypeError, "affine.*pair"),
        (dict(reducer=reducers.affine, xs=(X, X[:, :2])), ValueError, "affine.*broadcast"),
        (dict(reducer=reducers.softmax_mean, xs=(X, X[:, :2])), ValueError, "softmax_mean.*leading"),
        (dict(reducer=reducers.logsumexp, xs=1j * X), TypeError, "logsumexp.*real"),
        (dict(reducer=reducers.affine, xs=(X, X), init=0), TypeError, "init"),
        (dict(reducer=reducers.affine, xs=(X, X), init=(1, X)), ValueError, "init"),
        (dict(where=flags(3)), ValueError, "where.*vmap"),
        (dict(where=flags(4, 2)), ValueError, "where.*vmap"),
        (dict(where=flags(4, 3), prologue=jnp.exp), ValueError, "where.*vmap"),
        (dict(prologue=lambda x: "x"), TypeError, "prologue"),
        (dict(axis=(0, 1), axis_name="devices"), ValueError, "axis_name"),
    ),
    jf.accumulate: (
        dict(reducer=reducers.sum, xs=X),
        (dict(axis=None), TypeError, "axis"),
        (dict(restart=IDS), TypeError, "restart"),
        (dict(restart=lambda x: True), TypeError, "restart"),
        (dict(restart=flags(4, 3), output=jnp.add), ValueError, "restart.*vmap"),
        (dict(axis=1, output=jnp.dot), ValueError, "output.*axis"),
    ),
    jf.segment_reduce: (
        dict(reducer=reducers.sum, xs=X, segment_ids=IDS, num_segments=2),
        (dict(segment_ids=IDS / 2), TypeError, "segment_ids"),
        (dict(segment_ids=IDS[:3]), ValueError, "segment_ids"),
        (dict(segment_ids=IDS[:, None]), ValueError, "segment_ids"),
        (dict(num_segments=-1), ValueError, "num_segments"),
        (dict(num_segments=None), TypeError, "num_segments"),
        (dict(where=flags(4, 3)), ValueError, "where.*vmap"),
    ),
    jf.scatter: (
        dict(operand=X, indices=IDS, updates=X),
        (dict(operand={}), ValueError, "operand"),
        (dict(operand=(X, X)), TypeError, "updates.*structure"),
        (dict(operand=X.astype(np.int32)), TypeError, "updates.*float32.*int32"),
        (dict(updates=1j), TypeError, "updates.*complex"),
        (dict(updates=X[0]), ValueError, "updates.*rank"),
        (dict(updates=X[:2], combine=jnp.add), ValueError, "updates"),
        (dict(indices=flags(4)), TypeError, "indices"),
        (dict(indices=()), ValueError, "indices"),
        (dict(indices=(IDS, IDS[:3])), ValueError, "indices.*broadcast"),
        (dict(indices=(IDS, IDS), axis=1), ValueError, "indices.*axis"),
        (dict(axis=(0, 1)), ValueError, "axis"),
        (dict(where=flags(4, 3)), ValueError, "where"),
        (dict(combine="sum"), ValueError, "combine"),
        (dict(combine=reducers.sum), TypeError, "combine"),
        (dict(combine=jnp.outer), ValueError, "combine"),
        (dict(deterministic=None), TypeError, "deterministic"),
    ),
    jf.nn.dot_product_attention: (
        dict(query=HEADS, key=HEADS, value=HEADS),
        (dict(query=X), ValueError, "query"),
        (dict(query=HEADS[:, :, :3]), ValueError, "heads of query"),
        (dict(key=HEADS[..., :7]), ValueError, "key.*head size"),
        (dict(value=HEADS[:, :4]), ValueError, "value"),
        (dict(bias=X), ValueError, "bias"),
        (dict(mask=flags(3, 1, 1, 1)), ValueError, "mask"),
        (dict(scale=IDS), ValueError, "scale"),
        (dict(query_seq_lengths=IDS), ValueError, "query_seq_lengths"),
        (dict(key_value_seq_lengths=np.ones(2)), TypeError, "key_value_seq_lengths"),
        (dict(local_window_size=(1, 2, 3)), TypeError, "local_window_size"),
        (dict(score_mod=lambda *_: X), ValueError, "score_mod"),
        (dict(mask_mod=flags(5, 5)), TypeError, "mask_mod"),
        (dict(mask_mod=lambda i, j: i >= j), TypeError, r"mask_mod.*batch, head, q_index, kv_index.*\(i, j\)"),
        (dict(score_mod=lambda score: score), TypeError, "score_mod.*score, batch"),
        (dict(segment_ids=IDS), ValueError, r"segment_ids must have shape \(2, 5\)"),
        (dict(segment_ids=np.ones((2, 5))), TypeError, "segment_ids"),
        (dict(segment_ids=np.full((2, 5), 2**32)), ValueError, "segment_ids must fit"),
        (dict(segment_ids=(np.ones((2, 5), "i4"), np.ones((2, 5), "u4"))), TypeError, "segment_ids.*one dtype"),
        (dict(query=HEADS[:, :1], segment_ids=np.ones((2, 5), int)), ValueError, "segment_ids must be a pair"),
        (dict(query_offset=IDS), ValueError, "query_offset"),
        (dict(query_offset=1.5), TypeError, "query_offset"),
        (dict(sinks=1.0), ValueError, "sinks"),
    ),
    jf.nn.paged_attention: (
        dict(query=HEADS[0], key_pages=HEADS, value_pages=HEADS, page_table=IDS[:, None], lengths=IDS),
        (dict(query=HEADS), ValueError, "query"),
        (dict(query=HEADS[0, :2]), ValueError, "query_starts"),
        (dict(query=HEADS[0, :, :3]), ValueError, "heads of query"),
        (dict(key_pages=HEADS[..., :7]), ValueError, "key_pages.*head size"),
        (dict(value_pages=HEADS[:1]), ValueError, "value_pages"),
        (dict(value_pages=HEADS.astype(int)), TypeError, "value_pages"),
        (dict(page_table=IDS), ValueError, "page_table"),
        (dict(page_table=X), TypeError, "page_table"),
        (dict(lengths=IDS[1:]), ValueError, "lengths"),
        (dict(query_starts=IDS), ValueError, "query_starts"),
        (dict(key_scale=X), ValueError, "key_scale"),
    ),
    jf.nn.softmax: (
        dict(x=X),
        (dict(axis=2), ValueError, "axis"),
        (dict(where=flags(4)), ValueError, "where"),
        (dict(where=X), TypeError, "where"),
    ),
    jf.nn.segment_softmax: (
        dict(logits=X, segment_ids=IDS, num_segments=2),
        (dict(logits=1.0), ValueError, "logits"),
        (dict(segment_ids=IDS[:2]), ValueError, "segment_ids"),
    ),
    jf.nn.linear_cross_entropy: (
        dict(hidden=X, weight=X, labels=IDS),
        (dict(weight=X.T), ValueError, "weight"),
        (dict(labels=IDS[:3]), ValueError, "labels"),
        (dict(labels=X[:, 0]), TypeError, "labels"),
        (dict(bias=X[0]), ValueError, "bias"),
    ),
    jf.Reducer: (
        dict(combine=jnp.add, identity=0),
        (dict(combine="add"), TypeError, "combine"),
        (dict(finish=1), TypeError, "finish"),
        (dict(positional=True), ValueError, "positional"),
    ),
    jf.check_reducer: (dict(reducer=reducers.sum, xs=X), (dict(xs=X[:0]), ValueError, "xs")),
    reducers.top_k: (dict(k=1), (dict(k=0), ValueError, "k must"), (dict(k=1.5), TypeError, "k must")),
}


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        pytest.param(functools.partial(function, **valid | change), kind, words, id=f"{function.__name__}-{words}")
        for function, (valid, *misuses) in MISUSES.items()
        for change, kind, words in misuses
    ],
)
def test_misuse(call, kind, words):
    with pytest.raises(kind, match=words):
        jax.eval_shape(call)


def test_a_static_argument_that_is_traced():
    with pytest.raises(TypeError, match=r"num_segments.*static"):
        jax.eval_shape(lambda count: jf.segment_reduce(reducers.sum, X, IDS, count), 2)


def test_a_position_that_its_dtype_cannot_hold():
    with pytest.raises(ValueError, match=r"xs.*jax_enable_x64"):
        jax.eval_shape(lambda xs: jf.reduce(reducers.argmax, xs), jax.ShapeDtypeStruct((2**31 + 1,), np.int8))


PAIRS, one, three = (X, X), lambda a: a, lambda a, b, c: a
WRONG_PARAMETERS = {
    r"prologue\(element\), but it takes \(a, b\)": lambda: jf.reduce(reducers.sum, PAIRS, prologue=lambda a, b: a * b),
    r"where\(element\)": lambda: jf.fold(jnp.add, X[0], X, where=jax.jit(three)),
    r"step\(state, element\)": lambda: jf.fold(three, 0.0, PAIRS),
    r"f\(carry, x\)": lambda: jf.scan(one, 0.0, X),
    r"epilogue\(result\), but it takes \(a, b, c\)": lambda: jf.reduce(reducers.moments, X, epilogue=three),
    r"epilogue\(result\), but it takes \(\)": lambda: jf.segment_reduce(reducers.sum, X, IDS, 2, epilogue=lambda: 0),
    r"output\(result, element\)": lambda: jf.accumulate(reducers.sum, X, output=one),
    r"combine\(old, update\)": lambda: jf.scatter(X, IDS, X, one),
    r"combine\(a, b\)": lambda: jf.reduce(jf.Reducer(one, 0), X),
    r"lift\(element, position\)": lambda: jf.reduce(jf.Reducer(jnp.add, 0, one, positional=True), X),
    r"finish\(state\)": lambda: jf.reduce(jf.Reducer(jnp.add, 0, finish=three), X),
    r"share\(part, total\)": lambda: jf.reduce(jf.Reducer(jnp.add, 0, share=one), X),
}


@pytest.mark.parametrize("words", WRONG_PARAMETERS)
def test_a_function_with_the_wrong_parameters(words):
    with pytest.raises(TypeError, match=rf"must take (one argument|two arguments), as in {words}"):
        jax.eval_shape(WRONG_PARAMETERS[words])


def test_a_type_error_inside_a_function_is_left_as_it_is():
    with pytest.raises(TypeError, match="missing 2 required"):
        jf.reduce(reducers.sum, X, prologue=lambda x: three(x))
