from scaling.config import BY_RULE, Amount, Config, Count, later


class RopeScaling(Config):
    """Llama 3's way to lengthen a context: slow frequencies are slowed further, and fast ones are kept."""

    factor: Amount
    low_freq_factor: Amount
    high_freq_factor: Amount
    original_context: Count


class ModelConfig(Config):
    """A pre-norm decoder with RMSNorm, rotary positions, SwiGLU and no biases."""

    width: Count = BY_RULE
    depth: Count = BY_RULE
    heads: Count = BY_RULE
    kv_heads: Count = BY_RULE  # fewer than `heads` gives grouped-query attention
    head_dim: Count = BY_RULE
    ffn: Count = BY_RULE
    vocab_size: Count = BY_RULE  # always the tokenizer's
    context: Count = 2048
    tie_embeddings: bool = False
    qk_norm: bool = True
    qkv_bias: bool = later(False)  # as in Qwen2
    rope_base: Amount = 10_000.0
    rope_scaling: RopeScaling | None = later(None)
    norm_epsilon: Amount = 1e-6
