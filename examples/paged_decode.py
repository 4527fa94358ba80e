"""Greedy text from GPT-2 with a paged KV cache, as a server makes it. The model is that of generate.py.

Every call has room for the same number of tokens, so one compiled function serves all. Running requests decode a token
each, and prompts fill the rest in chunks. Pages are handed out in shuffled order, and unused slots hold NaN.
"""

import argparse
import functools
import warnings

import generate
import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf

PAGE, ROOM = 16, 24
PROMPTS = [
    "One, two, three, four,",
    "The telescope was invented in the Netherlands in 1608, and within two years Galileo had turned one to the sky, "
    "where he saw mountains on the Moon and four small stars that circled",
    "My favourite food is",
]


@functools.partial(jax.jit, donate_argnums=1)
def forward(weights, cache, tokens, positions, pages, table, lengths, starts):
    """The token that follows each request's last row, and the cache. A page of -1 writes nothing."""

    def attend(q, k, v, stored):
        stored = jf.scatter(stored, (pages, positions % PAGE), (k, v))
        return jf.nn.paged_attention(q, *stored, table, lengths, starts), stored

    return generate.next_tokens(weights, cache, tokens, positions, attend, starts[1:] - 1)


def serve(model, prompts, steps):
    """The tokens of each prompt with `steps` more, and how many rows each request had in each call."""
    texts, heads = [list(model.tokenizer.encode(prompt).ids) for prompt in prompts], model.config["n_head"]
    wanted = np.array([len(text) + steps for text in texts])
    if not all(texts) or wanted.max() > model.config["n_positions"]:
        raise ValueError(f"a prompt must not be empty, or grow past {model.config['n_positions']} tokens")
    needed = -(-wanted // PAGE)
    free = np.random.default_rng(0).permutation(needed.sum()).tolist()
    table, lengths = np.full((len(texts), needed.max()), -1), np.zeros(len(texts), int)
    blank = lambda: jnp.full((len(free), PAGE, heads, model.config["n_embd"] // heads), np.nan, np.float32)
    cache, history = [(blank(), blank()) for _ in range(model.config["n_layer"])], []

    while (waiting := np.array([len(t) - n if len(t) < end else 0 for t, n, end in zip(texts, lengths, wanted)])).any():
        counts = np.zeros_like(waiting)
        for request in np.argsort(waiting, kind="stable"):
            counts[request] = min(waiting[request], ROOM - counts.sum())
        rows = []
        for request, text in enumerate(texts):
            for position in range(lengths[request], lengths[request] + counts[request]):
                if position % PAGE == 0:
                    table[request, position // PAGE] = free.pop()
                rows.append((text[position], position, table[request, position // PAGE]))
        lengths, starts = lengths + counts, np.cumsum([0, *counts])
        columns = np.array(rows + [(0, 0, -1)] * (ROOM - len(rows))).T
        chosen, cache = forward(model.weights, cache, *columns, table.copy(), lengths, starts)
        for text, token, length, count in zip(texts, chosen.tolist(), lengths, counts):
            text += [token] * bool(count and length == len(text))
        history.append(counts.tolist())
    return texts, history


def unpaged(model, prompts, steps):
    """The same tokens from plain JAX, with a contiguous cache."""
    ends = [len(model.tokenizer.encode(prompt).ids) + steps for prompt in prompts]
    return [text[:end] for text, end in zip(generate.generate(model, prompts, steps, generate.PLAIN), ends)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    warnings.simplefilter("error", jf.FallbackWarning)  # Plain XLA must not stand in for a kernel.
    jax.config.update("jax_default_matmul_precision", "highest")  # On a GPU, TF32 could tip a close choice.
    model = generate.load(options.model)
    texts, _ = serve(model, options.prompts, options.steps)
    print(*map(model.tokenizer.decode, texts), sep="\n---\n")
    if texts != unpaged(model, options.prompts, options.steps):
        raise SystemExit("An unpaged cache in plain JAX gives different tokens.")
    print("---\nAn unpaged cache in plain JAX gives the same tokens.")
