from typing import NamedTuple

from scaling.model.config import ModelConfig


class ParamCounts(NamedTuple):
    params: int  # the weights that multiply each token: blocks, final norm and output head
    params_total: int  # every stored weight, so also the input embedding unless it is the head
    params_blocks: int


def block_matrix_weights(model: ModelConfig) -> int:
    """The entries of one block's matrices."""
    attention = 2 * model.width * model.head_dim * (model.heads + model.kv_heads)
    return attention + 3 * model.width * model.ffn


def count_params(model: ModelConfig) -> ParamCounts:
    norms = 2 * model.width + (2 * model.head_dim if model.qk_norm else 0)
    biases = model.head_dim * (model.heads + 2 * model.kv_heads) if model.qkv_bias else 0
    blocks = model.depth * (block_matrix_weights(model) + norms + biases)
    table = model.vocab_size * model.width
    params = blocks + model.width + table
    return ParamCounts(params, params if model.tie_embeddings else params + table, blocks)
