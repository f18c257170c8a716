"""An LSTM that also attends to its own earlier outputs, so that not all of the past must fit in its cells."""

from functools import partial

from flax import nnx

from scaling.model.attention import Attention, View
from scaling.model.blocks.base import BlockCounts, attention_counts
from scaling.model.blocks.lstm import Lstm
from scaling.model.config import ModelConfig
from scaling.model.head_loss import Hidden
from scaling.model.kernels import Kernels
from scaling.model.layers import norm


class LstmAttention(Lstm):
    def __init__(self, config: ModelConfig, kernels: Kernels, rngs: nnx.Rngs, crossing: bool) -> None:
        super().__init__(config, kernels, rngs, crossing)
        self.attention_norm = norm(config, kernels.dtype, rngs)
        self.attention = Attention(config, kernels, rngs)

    def __call__(self, x: Hidden, view: View) -> Hidden:
        x = super().__call__(x, view)
        return self.residual(x, self.attention_norm, partial(self.attention, view=view))

    @staticmethod
    def counts(config: ModelConfig) -> BlockCounts:
        return Lstm.counts(config).plus(attention_counts(config))

    @staticmethod
    def usual_ffn(config: ModelConfig) -> float:
        return 1.0
