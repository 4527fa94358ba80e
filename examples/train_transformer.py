"""Trains a small transformer whose attention learns a bias for each head and distance, through `score_mod`.

The task is to repeat the token from three places back. The model has no position embedding, so only that bias can
solve it. The same model is then trained on plain JAX attention, and the two loss curves are compared.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

import jaxfold as jf

VOCABULARY, WIDTH, HEADS, LAYERS, DISTANCES, LAG = 16, 32, 2, 2, 8, 3


def attention(q, k, v, distance_bias):
    def score_mod(score, batch, head, q_index, kv_index):
        return score + distance_bias[head, jnp.clip(q_index - kv_index, 0, DISTANCES - 1)]

    return jf.nn.dot_product_attention(q, k, v, is_causal=True, score_mod=score_mod)


def plain_attention(q, k, v, distance_bias):
    positions = jnp.arange(q.shape[1])
    bias = distance_bias[:, jnp.clip(positions[:, None] - positions, 0, DISTANCES - 1)]
    return jax.nn.dot_product_attention(q, k, v, bias, is_causal=True)


def initial_weights(random):
    matrix = lambda rows, columns: random.normal(0, 0.5 * rows**-0.5, (rows, columns)).astype(np.float32)
    layer = lambda: {
        "qkv": matrix(WIDTH, 3 * WIDTH),
        "distance_bias": np.zeros((HEADS, DISTANCES), np.float32),
        "out": matrix(WIDTH, WIDTH),
        "up": matrix(WIDTH, 2 * WIDTH),
        "down": matrix(2 * WIDTH, WIDTH),
    }
    return matrix(VOCABULARY, WIDTH), [layer() for _ in range(LAYERS)], matrix(WIDTH, VOCABULARY)


def loss(weights, tokens, attention):
    embedding, layers, readout = weights
    x = embedding[tokens]
    for layer in layers:
        q, k, v = jnp.unstack((jax.nn.standardize(x) @ layer["qkv"]).reshape(*tokens.shape, 3, HEADS, -1), axis=2)
        x += attention(q, k, v, 10 * layer["distance_bias"]).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    log_chances = jax.nn.log_softmax(jax.nn.standardize(x[:, LAG:]) @ readout)
    return -jnp.take_along_axis(log_chances, tokens[:, :-LAG, None], -1).mean()


def train(attention, steps, length=64):
    """The loss at each step of RMSProp."""

    @jax.jit
    def step(weights, squares, tokens):
        value, gradients = jax.value_and_grad(loss)(weights, tokens, attention)
        squares = jax.tree.map(lambda square, g: 0.9 * square + 0.1 * g**2, squares, gradients)
        weights = jax.tree.map(lambda w, g, s: w - 0.005 * g / jnp.sqrt(s + 1e-8), weights, gradients, squares)
        return weights, squares, value

    random = np.random.default_rng(0)
    weights, losses = initial_weights(random), []
    squares = jax.tree.map(np.zeros_like, weights)
    for _ in (progress := tqdm.trange(steps, desc=attention.__name__)):
        weights, squares, value = step(weights, squares, random.integers(VOCABULARY, size=(8, length)))
        losses.append(float(value))
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    return np.array(losses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    ours, theirs = train(attention, steps), train(plain_attention, steps)
    print(f"loss {ours[0]:.3f} -> {ours[-1]:.3f}; largest gap to plain JAX's curve: {abs(ours - theirs).max():.1e}")
