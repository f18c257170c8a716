"""The shapes that stand in for real ones in a rehearsal."""

import math
from dataclasses import replace

from flax import nnx

from scaling.config import BY_RULE, digest
from scaling.model.config import ModelConfig
from scaling.model.kernels import Kernels
from scaling.model.language_model import Arrays, LanguageModel
from scaling.model.network import Network, named_weights


def toy_shape(model: ModelConfig, width: int, tensor: int = 1) -> ModelConfig:
    kv_heads = math.lcm(2, tensor)
    heads = kv_heads if model.kv_heads in (BY_RULE, model.heads) else 2 * kv_heads
    depth = 2 if model.shared_layers else 1
    return model.replace(
        width=width, depth=depth, heads=heads, kv_heads=kv_heads, head_dim=8, ffn=width * kv_heads
    )


def toy_model(model: LanguageModel) -> LanguageModel:
    """Its heads divide among as many devices as the real ones do."""
    config = toy_shape(model.config, width=24, tensor=model.config.kv_heads)

    def read_weights() -> Arrays:
        return {name: w[...] for name, w in named_weights(Network(config, Kernels(), nnx.Rngs(0))).items()}

    return replace(model, identity=digest("toy", model.identity), config=config, read_weights=read_weights)
