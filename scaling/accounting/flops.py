"""FLOPs of matrix products: a multiply and an add are two, and nothing recomputed is counted."""

from scaling.accounting.params import block_matrix_weights
from scaling.model.config import ModelConfig

TRAINING_PASSES = 3  # forward, and backward once for the inputs and once for the weights


def causal_pairs(length: int) -> int:
    """Pairs of query and key in one sequence. A token attends to itself too."""
    return length * (length + 1) // 2


def forward_flops(model: ModelConfig, tokens: int, pairs: int) -> int:
    """One pass over `tokens` tokens, among which `pairs` pairs attend. The input lookup is no product."""
    weights = model.depth * block_matrix_weights(model) + model.width * model.vocab_size
    per_pair = 2 * model.depth * model.heads * model.head_dim  # one product scores, and one mixes
    return 2 * (tokens * weights + pairs * per_pair)


def head_flops(model: ModelConfig, tokens: int) -> int:
    return 2 * tokens * model.width * model.vocab_size


def reading_flops(model: ModelConfig, tokens: int, after: int = 0) -> int:
    """Of tokens that are given, behind `after` cached ones. They need no logits."""
    return writing_flops(model, tokens, after) - head_flops(model, tokens)


def writing_flops(model: ModelConfig, tokens: int, after: int) -> int:
    """Of generating `tokens` tokens behind `after` cached ones."""
    return forward_flops(model, tokens, tokens * after + causal_pairs(tokens))
