"""Libraries that take jaxfold's functions in place of their own."""

import functools

import flax.linen
import jax
import jraph
import numpy as np
from oracles import KERNEL, assert_gradients_close, integers, normal

import jaxfold as jf


def test_flax_attention():
    x = normal(0, (2, 13, 12))
    default = flax.linen.MultiHeadDotProductAttention(num_heads=3)
    ours = default.clone(attention_fn=functools.partial(jf.nn.dot_product_attention, **KERNEL))
    mask = flax.linen.make_causal_mask(x[..., 0])
    assert_gradients_close(
        functools.partial(ours.apply, mask=mask),
        functools.partial(default.apply, mask=mask),
        jax.jit(default.init)(jax.random.key(0), x),
        x,
    )


def test_jraph_graph_network():
    graph = jraph.GraphsTuple(
        nodes=None,
        edges=None,
        globals=None,
        senders=np.append(integers(1, 0, 5, 12), integers(2, 5, 11, 20)),
        receivers=np.append(integers(3, 0, 5, 12), integers(4, 5, 11, 20)),
        n_node=np.array([5, 6]),
        n_edge=np.array([12, 20]),
    )

    def run(aggregations, nodes, edges, globals_):
        update = lambda *features: jax.numpy.tanh(sum(features) / 2)
        network = jraph.GraphNetwork(
            update,
            update,
            update,
            attention_logit_fn=lambda edges, *_: edges[:, :1],
            attention_reduce_fn=lambda edges, weights: edges * weights,
            **aggregations,
        )
        result = network(graph._replace(nodes=nodes, edges=edges, globals=globals_))
        return result.nodes, result.edges, result.globals

    segment_sum = functools.partial(jf.segment_reduce, jf.reducers.sum, **KERNEL)
    ours = {
        "aggregate_edges_for_nodes_fn": segment_sum,
        "aggregate_nodes_for_globals_fn": segment_sum,
        "aggregate_edges_for_globals_fn": segment_sum,
        "attention_normalize_fn": functools.partial(jf.nn.segment_softmax, **KERNEL),
    }
    features = normal(5, (11, 4), (32, 4), (2, 4))
    assert_gradients_close(functools.partial(run, ours), functools.partial(run, {}), *features)
