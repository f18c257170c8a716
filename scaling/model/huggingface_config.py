"""Reads the config.json of a Llama-family model. Each key is implemented, known to be inert, or refused."""

import json
from typing import Any

from pydantic import ValidationError

from scaling.errors import UserError
from scaling.model.config import ModelConfig
from scaling.model.huggingface import CONFIG_KEYS, ROPE_SCALING_KEYS

type Json = dict[str, Any]

# What `transformers` takes an absent key to mean. None is worked out from other keys.
DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": 11_008,
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-6,
}
QWEN_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 32,
    "intermediate_size": 22_016,
    "vocab_size": 151_936,
    "max_position_embeddings": 32_768,
}
MISTRAL_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
FAMILIES = {
    "llama": DEFAULTS,
    "mistral": MISTRAL_DEFAULTS,
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
}

ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_bias": False,  # unlike Qwen2's, it is on the output projection too
    "mlp_bias": False,
    "sliding_window": None,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
    "quantization_config": None,
}
INERT = {
    # Of training
    *("attention_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing"),
    # Of how `transformers` stores or runs the model
    *("dtype", "torch_dtype", "use_cache", "_attn_implementation_autoset", "transformers.js_config"),
    # Of where it came from
    *("_name_or_path", "transformers_version", "is_llama_config", "unsloth_fixed", "unsloth_version"),
    # Of the text, which is the codec's business
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    "max_window_layers",  # of a window that is off
}


def read_config(document: Json, name: str) -> ModelConfig:
    """`name` is the model's, for messages."""
    family = _family(document, name)
    settings = FAMILIES[family] | document
    if family.startswith("qwen"):
        settings.pop("sliding_window", None)  # it counts only with use_sliding_window
    rope = _take_rope(settings)
    if refused := [*_unimplemented(settings), *_unimplemented_rope(rope)]:
        raise UserError(f"{name} needs what this lab does not implement: {'; '.join(refused)}.")

    ours = {key: settings[theirs] for key, theirs in CONFIG_KEYS.items()}
    ours |= {"qk_norm": family == "qwen3", "qkv_bias": family == "qwen2", "rope_base": rope["rope_theta"]}
    if rope["rope_type"] == "llama3":
        rope.setdefault("original_max_position_embeddings", ours["context"])
        ours["rope_scaling"] = {key: rope.get(theirs) for key, theirs in ROPE_SCALING_KEYS.items()}
    return _validated(ours, name)


def _family(document: Json, name: str) -> str:
    family = str(document.get("model_type"))
    if family not in FAMILIES:
        raise UserError(f"{name} has the model_type {family}. Supported are {', '.join(FAMILIES)}.")
    for architecture in document.get("architectures") or ():
        if architecture.lower() != f"{family}forcausallm":
            raise UserError(f"{name} is a {architecture}, and only {family.title()}ForCausalLM is supported.")
    return family


def _take_rope(settings: Json) -> Json:
    """In the spelling of transformers 5. Where both are given, the same one wins as there."""
    old, new = settings.pop("rope_scaling", None), settings.pop("rope_parameters", None)
    rope = dict(old or new or {})
    return {"rope_type": rope.pop("type", "default"), "rope_theta": settings["rope_theta"]} | rope


def _unimplemented(settings: Json) -> list[str]:
    known = {"model_type", "architectures", *CONFIG_KEYS.values(), *INERT}
    allowed = {key: [value] for key, value in ONLY_VALUE.items()}
    allowed["layer_types"] = [None, ["full_attention"] * len(settings.get("layer_types") or ())]
    return [
        _shown(key, value)
        for key, value in settings.items()
        if key not in known and value not in allowed.get(key, ())
    ]


def _unimplemented_rope(rope: Json) -> list[str]:
    if rope["rope_type"] not in ("default", "llama3"):
        return [_shown("rope_type", rope["rope_type"])]
    known = {
        "rope_type",
        "rope_theta",
        *(ROPE_SCALING_KEYS.values() if rope["rope_type"] == "llama3" else ()),
    }
    return [
        _shown(f"rope_parameters.{key}", value)
        for key, value in rope.items()
        if key not in known and (key, value) != ("partial_rotary_factor", 1)
    ]


def _validated(ours: Json, name: str) -> ModelConfig:
    implied = [key for key in ("kv_heads", "head_dim") if ours[key] is None]
    try:
        model = ModelConfig.model_validate({key: value for key, value in ours.items() if key not in implied})
    except ValidationError as error:
        fault = error.errors()[0]
        key = (CONFIG_KEYS | ROPE_SCALING_KEYS)[str(fault["loc"][-1])]
        raise UserError(f"{name} has {_shown(key, fault['input'])}. {fault['msg']}.") from error
    usual = {"kv_heads": model.heads, "head_dim": model.width // model.heads}
    model = model.replace(**{key: usual[key] for key in implied})
    if model.heads % model.kv_heads:
        raise UserError(f"{name} has {model.kv_heads} num_key_value_heads for {model.heads} heads.")
    return model


def _shown(key: str, value: Any) -> str:
    text = json.dumps(value)
    return f"{key} = {text if len(text) <= 60 else text[:57] + '...'}"
