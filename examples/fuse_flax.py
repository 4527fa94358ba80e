"""`jf.fuse` around an unedited Flax language model. Prints what was fused, the error and the speed."""

import flax.linen as nn
import jax
import optax
from comparing import compare

import jaxfold as jf


class LanguageModel(nn.Module):
    vocabulary: int
    width: int = 128

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def main(tokens=2048, vocabulary=16_000):
    model, text = LanguageModel(vocabulary), jax.random.randint(jax.random.key(0), (2, tokens + 1), 0, vocabulary)
    weights = jax.jit(model.init)(jax.random.key(1), text[:, :2])

    def loss(weights, text):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(weights, text[:, :-1]), text[:, 1:]).mean()

    fused = jf.fuse(loss)
    print(jf.explain(fused, weights, text))
    return compare(f"gradient for 2 x {tokens} tokens", jax.grad(fused), "Flax", jax.grad(loss), weights, text)


if __name__ == "__main__":
    main()
