"""Rotary positions (Su et al. 2021)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from scaling.model.config import ModelConfig


def rotate(
    x: Float[Array, "rows time heads dim"], positions: Int[Array, "*rows time"], config: ModelConfig
) -> Float[Array, "rows time heads dim"]:
    """Feature i pairs with i + dim/2, as in Hugging Face's Llama."""
    angles = positions[..., None, None] * _frequencies(config)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def _frequencies(config: ModelConfig) -> Float[Array, " dim/2"]:
    frequencies = config.rope_base ** (-jnp.arange(0, config.head_dim, 2) / config.head_dim)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    turns = scaling.original_context * frequencies / (2 * jnp.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = jnp.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)
