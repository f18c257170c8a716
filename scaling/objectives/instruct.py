"""Instruction tuning: next-token prediction on replies. Their prompts are read, and not scored."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from scaling.accounting.flops import TRAINING_PASSES, causal_pairs, forward_flops
from scaling.data.examples.encoding import encode_example
from scaling.data.examples.example import Example
from scaling.data.examples.store import ExampleStore
from scaling.model.config import ModelConfig
from scaling.model.network import Network
from scaling.objectives.backstage import Backstage, Table
from scaling.objectives.base import Loss
from scaling.objectives.laid_out import LaidOut, Rows


class Instruct(LaidOut):
    name: str = "instruct"

    def layout_key(self, backstage: Backstage) -> object:
        return self

    def lay_out(self, store: ExampleStore, backstage: Backstage) -> Rows:
        def rows(examples: Sequence[Example]) -> Table:
            table = self.blank_batch(backstage.model, len(examples))
            for row, example in enumerate(examples):
                tokens, scored = encode_example(backstage.codec, example.prompt, example.replies[0])
                length = min(len(tokens), backstage.model.context + 1)
                table["tokens"][row, :length] = tokens[:length]
                table["scored"][row, : length - 1] = scored[1:length]
            return table

        return Rows(rows(store.train), rows(store.held_out), {})

    def blank_batch(self, model: ModelConfig, rows: int) -> Table:
        return {
            "tokens": np.zeros((rows, model.context + 1), np.int32),
            "scored": np.zeros((rows, model.context), bool),
        }

    def loss(self, network: Network, batch: Table, state: PyTree) -> Loss:
        tokens, scored = jnp.asarray(batch["tokens"]), jnp.asarray(batch["scored"], jnp.float32)
        total, _ = network.loss(network(tokens[:, :-1]), tokens[:, 1:], scored)
        return Loss(total, scored.sum(), {"tokens": scored.any(axis=1).sum() * scored.shape[1]})

    def flops_per_example(self, model: ModelConfig) -> int:
        return TRAINING_PASSES * forward_flops(model, model.context, causal_pairs(model.context))
