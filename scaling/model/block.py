from flax import nnx
from jaxtyping import Array, Float

from scaling.model.attention import Attention, Past
from scaling.model.config import ModelConfig
from scaling.model.kernels import Kernels
from scaling.model.layers import linear, rms_norm


class SwiGLU(nnx.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels, rngs: nnx.Rngs) -> None:
        width, ffn = ("width", config.width), ("ffn", config.ffn)
        self.gate = linear(width, ffn, kernels.dtype, rngs)
        self.up = linear(width, ffn, kernels.dtype, rngs)
        # As in GPT-2, the gain keeps the sum of all residual branches the same size at any depth.
        self.down = linear(ffn, width, kernels.dtype, rngs, gain=(2 * config.depth) ** -0.5)

    def __call__(self, x: Float[Array, "rows time width"]) -> Float[Array, "rows time width"]:
        return self.down(nnx.silu(self.gate(x)) * self.up(x))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels, rngs: nnx.Rngs) -> None:
        width = ("width", config.width)
        self.attention_norm = rms_norm(width, config.norm_epsilon, kernels.dtype, rngs)
        self.attention = Attention(config, kernels, rngs)
        self.ffn_norm = rms_norm(width, config.norm_epsilon, kernels.dtype, rngs)
        self.ffn = SwiGLU(config, kernels, rngs)

    def __call__(
        self, x: Float[Array, "rows time width"], past: Past | None = None
    ) -> Float[Array, "rows time width"]:
        x = x + self.attention(self.attention_norm(x), past)
        return x + self.ffn(self.ffn_norm(x))
