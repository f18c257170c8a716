"""What LoRA adds to a step and takes from it."""

from functools import cache
from typing import NamedTuple

from scaling.accounting.flops import TRAINING_PASSES, head_flops
from scaling.model.config import ModelConfig
from scaling.model.lora import Lora

_sizes = cache(Lora.sizes)  # it traces a network


class Reach(NamedTuple):
    """How many tokens of one example pass through each part of the network that is trained."""

    tokens: int
    head: int
    source: int = 0  # of an encoder-decoder


def adapter_params(lora: Lora, model: ModelConfig) -> int:
    return sum(adapter for *_, adapter in _sizes(lora, model))


def adapter_flops(lora: Lora, model: ModelConfig, reach: Reach) -> int:
    """To add to the FLOPs of training every weight. A frozen matrix needs no gradient of its own."""
    change = sum(
        2 * (reach.source if reads_source else reach.tokens) * (TRAINING_PASSES * adapter - frozen)
        for reads_source, frozen, adapter in _sizes(lora, model)
    )
    return change * model.depth // model.stored_layers - head_flops(model, reach.head)
