"""Greedy text from GPT-2, with jaxfold's attention and a donated KV cache that `jf.scatter` writes in place.

Prompts join a running batch one after another, as on a server. The unused part of the cache holds NaN, so reading it
or losing a row would show at once.
"""

import argparse
import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import tokenizers

import jaxfold as jf


class Operations(NamedTuple):
    attention: Callable
    write: Callable  # (cache, (slots, positions), rows); a position of -1 writes nothing.
    unused: float


def plain_write(cache, places, rows):
    return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop", wrap_negative_indices=False), cache, rows)


JAXFOLD = Operations(jf.nn.dot_product_attention, jf.scatter, np.nan)
PLAIN = Operations(jax.nn.dot_product_attention, plain_write, 0.0)  # Here a masked NaN would spread.


class Model(NamedTuple):
    config: dict
    weights: dict
    tokenizer: Any


def load(name):
    """A GPT-2 model from a folder, or by its name on Hugging Face."""

    def path(file):
        return str(Path(name, file)) if Path(name).is_dir() else huggingface_hub.hf_hub_download(name, file)

    with safetensors.safe_open(path("model.safetensors"), "numpy") as file:
        keys = [key for key in file.keys() if not key.endswith(".attn.bias")]  # noqa: SIM118 (not a dict)
        weights = {key.removeprefix("transformer."): jnp.asarray(file.get_tensor(key), np.float32) for key in keys}
    config = json.loads(Path(path("config.json")).read_text())
    tokenizer = tokenizers.Tokenizer.from_file(path("tokenizer.json"))
    return Model(config, weights, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer)  # From 1.0 on.


def next_tokens(weights, cache, tokens, positions, attend, last):
    """The token that follows each of `tokens[last]`, and the new cache.

    `attend(q, k, v, stored)` gives one layer's attention and its part of the cache, with `k` and `v` written.
    """

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, written = weights["wte.weight"][tokens] + weights["wpe.weight"][positions], []
    for number, stored in enumerate(cache):
        layer = f"h.{number}"
        qkv = linear(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        mixed, stored = attend(*jnp.unstack(qkv.reshape(*tokens.shape, 3, *stored[0].shape[2:]), axis=-3), stored)
        written.append(stored)
        x += linear(f"{layer}.attn.c_proj", mixed.reshape(x.shape))
        x += linear(f"{layer}.mlp.c_proj", jax.nn.gelu(linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))))
    return jnp.einsum("bd,vd->bv", norm("ln_f", x[last]), weights["wte.weight"]).argmax(-1), written


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def forward(operations, is_prefill, weights, cache, tokens, slots, positions):
    """The next token of each row of `tokens`, and the cache. A prefill starts a slot; a decode continues them all."""

    def attend(q, k, v, stored):
        stored = operations.write(stored, (slots[:, None], positions), (k, v))
        if is_prefill:
            return operations.attention(q, k, v, is_causal=True), stored
        return operations.attention(q, *stored, key_value_seq_lengths=positions[:, 0] + 1), stored

    return next_tokens(weights, cache, tokens, positions, attend, np.s_[:, -1])


def generate(model, prompts, steps, operations=JAXFOLD):
    """The tokens of each prompt and its continuation. All running prompts take `steps` steps after each one joins."""
    waiting = [list(model.tokenizer.encode(prompt).ids) for prompt in prompts]
    longest, heads = max(map(len, waiting)) + steps * len(prompts), model.config["n_head"]
    if not all(waiting) or longest > model.config["n_positions"]:
        raise ValueError(f"a prompt must not be empty, or grow past {model.config['n_positions']} tokens")
    blank = lambda: jnp.full((len(prompts), longest, heads, model.config["n_embd"] // heads), operations.unused, "f4")
    cache = [(blank(), blank()) for _ in range(model.config["n_layer"])]
    texts, slots = [[] for _ in prompts], np.arange(len(prompts))
    for slot, prompt in enumerate(waiting):
        tokens, positions = np.array([prompt]), np.arange(len(prompt))[None]
        chosen, cache = forward(operations, True, model.weights, cache, tokens, slots[[slot]], positions)
        texts[slot] = prompt + chosen.tolist()
        for _ in range(steps):
            tokens = np.array([text[-1:] or [0] for text in texts])
            positions = np.array([[len(text) - 1] for text in texts])
            chosen, cache = forward(operations, False, model.weights, cache, tokens, slots, positions)
            for text, token in zip(texts[: slot + 1], chosen.tolist()):
                text.append(token)
    return texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The history of the telescope begins", "My favourite food is"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--check", action="store_true", help="compare the tokens with those of plain JAX")
    options = parser.parse_args()
    if options.check:
        warnings.simplefilter("error", jf.FallbackWarning)  # Plain XLA must not stand in for a kernel.
        jax.config.update("jax_default_matmul_precision", "highest")  # On a GPU, TF32 could tip a close choice.
    model = load(options.model)
    texts = generate(model, options.prompts, options.steps)
    print(*map(model.tokenizer.decode, texts), sep="\n---\n")
    if options.check:
        if texts != generate(model, options.prompts, options.steps, PLAIN):
            raise SystemExit("Plain JAX gives different tokens.")
        print("---\nPlain JAX gives the same tokens.")
