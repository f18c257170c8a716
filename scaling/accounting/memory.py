"""An estimate of the memory that a training step takes on each device."""

from typing import NamedTuple

from scaling.accounting.params import count_params, layer_matrix_weights
from scaling.model.blocks import BLOCKS
from scaling.model.config import ModelConfig

FLOAT32 = 4
NUMBER_BYTES = {"bfloat16": 2, "float32": FLOAT32}


class Layout(NamedTuple):
    """How one step is spread over devices and over time. It changes a result by rounding only."""

    data: int
    fsdp: int
    tensor: int
    microbatch: int  # sequences that a device takes at once
    remat: bool
    attention: str
    loss_chunks: int

    @property
    def devices(self) -> int:
        return self.data * self.fsdp * self.tensor

    @property
    def rows_at_once(self) -> int:
        return self.data * self.fsdp * self.microbatch


def step_bytes(model: ModelConfig, precision: str, layout: Layout) -> int:
    return _weight_bytes(model, precision, layout) + activation_bytes(model, precision, layout)


def state_bytes(model: ModelConfig, optimizer: str) -> int:
    """Of a checkpoint: each weight and Adam's two moments of it, or Muon's one."""
    under_muon = model.stored_layers * layer_matrix_weights(model) if optimizer == "muon" else 0
    return FLOAT32 * (3 * count_params(model).params_total - under_muon)


def _weight_bytes(model: ModelConfig, precision: str, layout: Layout) -> int:
    number, total = NUMBER_BYTES[precision], count_params(model).params_total
    # Weights, gradients, their running sum, and two moments or Muon's one and its workspace.
    sharded = 5 * FLOAT32 * total // (layout.fsdp * layout.tensor)
    # Weights are gathered and cast for the products, and kept for the backward pass unless it recomputes.
    held_layers = 1 if layout.remat else model.stored_layers
    head = model.width * model.vocab_size
    gathered = number * (held_layers * layer_matrix_weights(model) + head) + FLOAT32 * head
    return sharded + gathered // layout.tensor


def activation_bytes(model: ModelConfig, precision: str, layout: Layout) -> int:
    """Unlike the weights, these grow with the depth even where layers are shared."""
    number, block = NUMBER_BYTES[precision], BLOCKS[model.block].counts(model)
    scores = model.heads * model.context if block.per_pair and layout.attention == "plain" else 0
    split = number * block.kept + (FLOAT32 + number) * scores
    layer = number * 6 * model.width + split // layout.tensor
    layers = number * model.width * model.depth + 2 * layer if layout.remat else (model.depth + 1) * layer
    logits = (2 * FLOAT32 + number) * model.vocab_size // (layout.loss_chunks * layout.tensor)
    return layout.microbatch * model.context * (layers + logits)
