from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from scaling.model.attention_kernels import Keys, Queries
from scaling.model.config import ModelConfig
from scaling.model.kernels import Kernels
from scaling.model.layers import linear, rms_norm
from scaling.model.rotary import rotate


class Past(NamedTuple):
    """For tokens that continue earlier ones: where they stand, and how to attend to all that came before."""

    positions: Int[Array, "*rows time"]
    attend: Callable[[Queries, Keys, Keys], Queries]


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels, rngs: nnx.Rngs) -> None:
        self.config, self.kernels = config, kernels
        dtype, width = kernels.dtype, ("width", config.width)
        heads = ("heads", config.heads * config.head_dim)
        kv_heads = ("heads", config.kv_heads * config.head_dim)
        self.query = linear(width, heads, dtype, rngs, bias=config.qkv_bias)
        self.key = linear(width, kv_heads, dtype, rngs, bias=config.qkv_bias)
        self.value = linear(width, kv_heads, dtype, rngs, bias=config.qkv_bias)
        self.output = linear(heads, width, dtype, rngs, gain=(2 * config.depth) ** -0.5)
        if config.qk_norm:
            self.query_norm = rms_norm(("head_dim", config.head_dim), config.norm_epsilon, dtype, rngs)
            self.key_norm = rms_norm(("head_dim", config.head_dim), config.norm_epsilon, dtype, rngs)

    def __call__(
        self, x: Float[Array, "rows time width"], past: Past | None = None
    ) -> Float[Array, "rows time width"]:
        positions, attend = past or Past(jnp.arange(x.shape[1]), self.kernels.attend)
        query, key, value = (
            rearrange(project(x), "rows time (heads dim) -> rows time heads dim", dim=self.config.head_dim)
            for project in (self.query, self.key, self.value)
        )
        if self.config.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        mixed = attend(rotate(query, positions, self.config), rotate(key, positions, self.config), value)
        return self.output(rearrange(mixed, "rows time heads dim -> rows time (heads dim)"))
