"""Next-token prediction on packed documents, as in GPT."""

import jax.numpy as jnp
from jaxtyping import PyTree

from scaling.accounting.flops import TRAINING_PASSES, causal_pairs, forward_flops
from scaling.model.config import ModelConfig
from scaling.model.network import Network
from scaling.objectives.base import Loss
from scaling.objectives.packed import Packed, Windows


class Causal(Packed):
    name: str = "causal"

    def loss(self, network: Network, batch: Windows, state: PyTree) -> Loss:
        tokens, scored = jnp.asarray(batch.tokens), jnp.asarray(batch.scored, jnp.float32)
        total, nats = network.loss(network(tokens[:, :-1]), tokens[:, 1:], scored)
        metrics = {"tokens": jnp.sum(batch.scored), "text_nats": jnp.sum(nats, where=batch.is_text)}
        return Loss(total, scored.sum(), metrics)

    def flops_per_example(self, model: ModelConfig) -> int:
        return TRAINING_PASSES * forward_flops(model, model.context, causal_pairs(model.context))
