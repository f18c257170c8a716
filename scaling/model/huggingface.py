"""The decoder under Hugging Face's names: Qwen3 with QK-norm, Qwen2 with biases, and otherwise Llama."""

from typing import Any

from scaling.errors import UserError
from scaling.model.config import ModelConfig
from scaling.model.language_model import Arrays

CONFIG_KEYS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "rope_base": "rope_theta",  # the older spelling, which both transformers 4 and 5 read
    "norm_epsilon": "rms_norm_eps",
}

ROPE_SCALING_KEYS = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}

WEIGHT_NAMES = {
    "embed/embedding": "model.embed_tokens.weight",
    "blocks/attention_norm/scale": "model.layers.{layer}.input_layernorm.weight",
    "blocks/attention/query/kernel": "model.layers.{layer}.self_attn.q_proj.weight",
    "blocks/attention/key/kernel": "model.layers.{layer}.self_attn.k_proj.weight",
    "blocks/attention/value/kernel": "model.layers.{layer}.self_attn.v_proj.weight",
    "blocks/attention/query/bias": "model.layers.{layer}.self_attn.q_proj.bias",
    "blocks/attention/key/bias": "model.layers.{layer}.self_attn.k_proj.bias",
    "blocks/attention/value/bias": "model.layers.{layer}.self_attn.v_proj.bias",
    "blocks/attention/output/kernel": "model.layers.{layer}.self_attn.o_proj.weight",
    "blocks/attention/query_norm/scale": "model.layers.{layer}.self_attn.q_norm.weight",
    "blocks/attention/key_norm/scale": "model.layers.{layer}.self_attn.k_norm.weight",
    "blocks/ffn_norm/scale": "model.layers.{layer}.post_attention_layernorm.weight",
    "blocks/ffn/gate/kernel": "model.layers.{layer}.mlp.gate_proj.weight",
    "blocks/ffn/up/kernel": "model.layers.{layer}.mlp.up_proj.weight",
    "blocks/ffn/down/kernel": "model.layers.{layer}.mlp.down_proj.weight",
    "norm/scale": "model.norm.weight",
    "head/kernel": "lm_head.weight",
}


def huggingface_config(model: ModelConfig, end_of_text: int) -> dict[str, Any]:
    """The contents of config.json."""
    family = _family(model)
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        **{theirs: getattr(model, ours) for ours, theirs in CONFIG_KEYS.items()},
        "rope_scaling": _rope_scaling(model),
        "hidden_act": "silu",
        "sliding_window": None,
        "dtype": "float32",
        "bos_token_id": end_of_text,  # in training, each document follows the end of the last
        "eos_token_id": end_of_text,
    }


def huggingface_weights(weights: Arrays) -> Arrays:
    """The contents of model.safetensors, as views of `weights`."""
    tensors = {}
    for name, array in weights.items():
        layers = array if name.startswith("blocks/") else [array]
        for layer, tensor in enumerate(layers):
            # Flax keeps a kernel as (in, out), and PyTorch as (out, in).
            tensors[WEIGHT_NAMES[name].format(layer=layer)] = tensor.T if name.endswith("/kernel") else tensor
    return tensors


def _rope_scaling(model: ModelConfig) -> dict[str, Any] | None:
    if model.rope_scaling is None:
        return None
    settings = {theirs: getattr(model.rope_scaling, ours) for ours, theirs in ROPE_SCALING_KEYS.items()}
    return {"rope_type": "llama3", **settings}


def _family(model: ModelConfig) -> str:
    if model.qkv_bias:
        raise UserError(
            "A model with qkv_bias cannot be exported: only Qwen2 has those biases, and `transformers` "
            "would split its text as Qwen's tokenizer does, not as the run's did."
        )
    if model.qk_norm:
        return "Qwen3"
    # Llama's config refuses heads that do not divide the width. Mistral without a window is the same network.
    return "Mistral" if model.width % model.heads else "Llama"
