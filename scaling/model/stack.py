"""Blocks one upon another, from embedded tokens to hidden states."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from scaling.model.attention import Source, View
from scaling.model.attention_kernels import HIDDEN, Bias
from scaling.model.blocks import BLOCKS
from scaling.model.config import ModelConfig
from scaling.model.head_loss import Hidden
from scaling.model.kernels import Kernels
from scaling.model.layers import embedding, norm
from scaling.model.positions import RELATIVE_BUCKETS, relative_buckets, sinusoids

type Visible = Bool[Array, "#rows #time keys"]


class Stack(nnx.Module):
    def __init__(
        self, config: ModelConfig, kernels: Kernels, rngs: nnx.Rngs, causal: bool, crossing: bool = False
    ) -> None:
        self.config, self.kernels, self.causal = config, kernels, causal
        # One block whose weights have a leading axis of layers: it is traced once, whatever the depth.
        block, layer_keys = BLOCKS[config.block], jax.random.split(rngs.params(), config.depth)
        self.blocks = nnx.vmap(lambda key: block(config, kernels, nnx.Rngs(key), crossing))(layer_keys)
        self.norm = norm(config, kernels.dtype, rngs)
        if config.positions == "learned":
            self.places = embedding(("place", config.context), ("width", config.width), rngs)
        if config.positions == "relative":
            self.distances = embedding(("place", RELATIVE_BUCKETS), ("classes", config.heads), rngs)

    def run(self, x: Hidden, visible: Visible | None = None, source: Source | None = None) -> Hidden:
        """`visible` says which keys each query sees, in place of the stack's own rule."""
        positions, causal = jnp.arange(x.shape[1]), self.causal and visible is None
        bias = None if visible is None else hiding(visible)
        if self.config.positions == "relative":
            by_distance = self.distances(jnp.asarray(relative_buckets(x.shape[1], causal)))
            bias = jnp.moveaxis(by_distance, -1, 0)[None] + (0 if bias is None else bias)
        view = View(positions, partial(self.kernels.attend, causal=causal, bias=bias), source)
        block, layers = nnx.split(self.blocks)
        x = self.enter(x, positions)
        return self.leave(
            self.kernels.through_layers(lambda x, own: nnx.merge(block, own)(x, view), x, layers)
        )

    def enter(self, x: Hidden, positions: Int[Array, "*rows time"]) -> Hidden:
        if self.config.positions == "learned":
            x += self.places(positions)
        if self.config.positions == "sinusoidal":
            x += sinusoids(positions, self.config.width)
        # Blocks that end in a norm need none after them, and one before them.
        return self.norm(x) if self.config.norm_position == "after" else x.astype(self.kernels.dtype)

    def leave(self, x: Hidden) -> Hidden:
        return self.norm(x) if self.config.norm_position == "before" else x


def hiding(visible: Visible) -> Bias:
    return jnp.where(visible, 0, HIDDEN)[:, None]
