"""A linear-chain CRF's loss and Viterbi decoding. Prints the error and speed of `jf.scan` against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from comparing import compare

import jaxfold as jf


def sentence_loss(scan, transitions, emissions, tags):
    """The negative log-likelihood of `tags`. `transitions` is [from, to] and `emissions` is [words, tags]."""
    step = lambda totals, emission: (jax.nn.logsumexp(totals[:, None] + transitions, 0) + emission, None)
    totals, _ = scan(step, emissions[0], emissions[1:])
    score = emissions[jnp.arange(len(tags)), tags].sum() + transitions[tags[:-1], tags[1:]].sum()
    return jax.nn.logsumexp(totals) - score


def viterbi(scan, transitions, emissions):
    """The best tags: one scan notes the best way into each tag, and another walks back along those."""

    def step(best, emission):
        scores = best[:, None] + transitions
        return scores.max(0) + emission, scores.argmax(0)

    best, ways = scan(step, emissions[0], emissions[1:])
    first, others = scan(lambda tag, way: (way[tag], tag), best.argmax(), ways, reverse=True)
    return jnp.append(first, others)


def loss(scan, transitions, emissions, tags):
    return jax.vmap(functools.partial(sentence_loss, scan, transitions))(emissions, tags).mean()


def decode(scan, transitions, emissions):
    return jax.vmap(functools.partial(viterbi, scan, transitions))(emissions)


def random_batch(sentences, words, tags):
    random = np.random.default_rng(0)
    scores = (random.standard_normal(shape, np.float32) for shape in [(tags, tags), (sentences, words, tags)])
    return jax.device_put((*scores, random.integers(0, tags, (sentences, words))))


def main(sentences=256, words=128, tags=17):
    batch, scans = random_batch(sentences, words, tags), (jf.scan, jax.lax.scan)
    ours, theirs = (jax.grad(functools.partial(loss, scan), (0, 1)) for scan in scans)
    error = compare(f"CRF gradient, {sentences} x {words} words, {tags} tags", ours, "lax.scan", theirs, *batch)
    ours, theirs = (functools.partial(decode, scan) for scan in scans)
    return error, compare("Viterbi decoding", ours, "lax.scan", theirs, *batch[:2])


if __name__ == "__main__":
    main()
