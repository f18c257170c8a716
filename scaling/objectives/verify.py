"""A verifier: given a reply that is right so far, is its next token right too?

The verdict on a token is the head's logit for that token at the place before it, read as log-odds. So a
verifier is a plain decoder, and a single pass judges every step. As in Cobbe et al. 2021, it also learns
to predict the right token: one bit a step is little to learn arithmetic from.
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from scaling.model.network import Network
from scaling.objectives.base import Loss
from scaling.objectives.packed import Windows, tokens_read
from scaling.objectives.replies import Replies


class Verify(Replies):
    """A problem has one sound reply, so the step checker's label for any other next token is "wrong"."""

    name: str = "verify"

    def loss(self, network: Network, batch: Windows, state: PyTree) -> Loss:
        tokens, scored = jnp.asarray(batch.tokens), jnp.asarray(batch.scored, jnp.float32)
        logits = log_odds(network, tokens[:, :-1])
        labels = jax.nn.one_hot(tokens[:, 1:], logits.shape[-1])
        # Every slip is judged at once, each weighed by how often the model itself would make it.
        proposals = jax.lax.stop_gradient(jax.nn.softmax(logits))
        verdicts = (proposals * optax.sigmoid_binary_cross_entropy(logits, labels)).sum(-1)
        total = ((verdicts + optax.softmax_cross_entropy(logits, labels)) * scored).sum()
        return Loss(total, scored.sum(), {"tokens": tokens_read(batch)})


def log_odds(network: Network, tokens: Int[Array, "rows time"]) -> Float[Array, "rows time vocab"]:
    """For each token that might come next, the log-odds that it is right."""
    return network.logits(network(tokens))
