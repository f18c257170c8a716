"""Flax's layers, with this lab's initialisation and with a name on each axis of each weight.

The names are all that a model tells the trainer, which shards a weight and picks its optimizer by them.
"""

from flax import nnx
from jax.typing import DTypeLike

type Axis = str  # "vocab", "width", "heads", "head_dim" or "ffn"
type Dimension = tuple[Axis, int]


def linear(
    source: Dimension,
    target: Dimension,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
    gain: float = 1,
    bias: bool = False,
) -> nnx.Linear:
    """A product in `dtype` with float32 weights, whose outputs start `gain` times as large as its inputs."""
    return nnx.Linear(
        source[1],
        target[1],
        use_bias=bias,
        dtype=dtype,
        kernel_init=nnx.initializers.normal(gain * source[1] ** -0.5),
        kernel_metadata={"axes": (source[0], target[0])},
        bias_metadata={"axes": target[:1]},
        rngs=rngs,
    )


def rms_norm(over: Dimension, epsilon: float, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(over[1], epsilon=epsilon, dtype=dtype, scale_metadata={"axes": over[:1]}, rngs=rngs)


def embedding(vocab_size: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    # Looked up in float32: the gradient is a scatter-add, which bfloat16 would round for frequent tokens.
    return nnx.Embed(
        vocab_size,
        width,
        embedding_init=nnx.initializers.normal(width**-0.5),
        embedding_metadata={"axes": ("vocab", "width")},
        rngs=rngs,
    )
