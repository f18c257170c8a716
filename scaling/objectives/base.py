"""All that the training loop knows about an objective."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from scaling.accounting.params import ParamCounts, count_params
from scaling.config import Config
from scaling.data.store import TokenStore
from scaling.errors import UserError
from scaling.model.config import Architecture, ModelConfig
from scaling.model.head_loss import Hidden
from scaling.model.kernels import Kernels
from scaling.model.network import Network, Tokens
from scaling.train.state import TrainState

type Batch = PyTree
"""Any tree of arrays with one row for each example. A row of zeros is padding, and must have no weight."""


class Loss(NamedTuple):
    """Sums, never means, so that microbatches and devices of unequal weight add up exactly."""

    total: Float[Array, ""]
    weight: Float[Array, ""]
    metrics: dict[str, Array]  # "tokens", an integer, counts the tokens that were read


class Objective(Config):
    """The fields of a subclass are its settings in a study file, and part of a run's name."""

    name: str

    architecture: ClassVar[Architecture] = "decoder"
    masks_attention: ClassVar[bool] = False  # by a rule of its own, which the fused kernels do not take
    likelihood: ClassVar[Literal["exact", "bound"]] = "exact"  # what its bits per byte are, if it has any

    def adapt(self, model: ModelConfig) -> ModelConfig:
        """The model as a study gives it, made fit for this objective or refused. The dial comes after.

        An objective adds its own tokens here, after the tokenizer's.
        """
        if "architecture" in model.model_fields_set and model.architecture != self.architecture:
            raise UserError(
                f"The objective {self.name} trains an architecture of the kind {self.architecture}, and "
                f"model.architecture is {model.architecture}. A preset sets that too. Change one of the two."
            )
        if model.positions == "none" and self.architecture != "decoder":
            raise UserError("With model.positions=none, an encoder would see a bag of words.")
        return model.replace(architecture=self.architecture)

    def build(self, model: ModelConfig, kernels: Kernels, rngs: nnx.Rngs) -> nnx.Module:
        """Every network that the loss needs, frozen ones too."""
        return Network(model, kernels, rngs)

    def count_params(self, model: ModelConfig) -> ParamCounts:
        """Of all that `build` makes."""
        return count_params(model)

    def represent(self, network: Any, tokens: Tokens, real: Bool[Array, "rows time"]) -> Hidden:
        """What the trained network makes of whole texts, for a probe to read. Padding comes last."""
        if self.architecture == "encoder-decoder":
            return network.encode(tokens, real).states
        return network(tokens, real[:, None] if self.architecture == "encoder" else None)

    def trainable(self) -> nnx.filterlib.Filter:
        return nnx.Param

    def initial_state(self) -> PyTree:
        """Arrays of the objective's own, which are checkpointed with the weights."""
        return {}

    def next_state(self, state: PyTree, loss: Loss) -> PyTree:
        return state

    @abstractmethod
    def blank_batch(self, model: ModelConfig, rows: int) -> Batch:
        """Padding only. Its shapes let a step compile before there is any data."""

    @abstractmethod
    def batch(
        self,
        model: ModelConfig,
        store: TokenStore,
        seed: int,
        examples: Int[np.ndarray, " rows"],
        state: TrainState,
    ) -> Batch:
        """The examples with these numbers, counted from the start of the run.

        A row may depend on its own number but not on its neighbours. Only on-policy methods read `state`.
        """

    @abstractmethod
    def loss(self, network: Any, batch: Batch, state: PyTree) -> Loss: ...

    @abstractmethod
    def held_out(self, model: ModelConfig, store: TokenStore) -> Batch:
        """All the evaluation text, as one batch."""

    def scores(self, loss: Loss, store: TokenStore) -> dict[str, float]:
        """Columns of the table, from the sums over the evaluation text."""
        return {"loss": float(loss.total / loss.weight)}

    @abstractmethod
    def flops_per_example(self, model: ModelConfig) -> int: ...

    @abstractmethod
    def tokens_per_epoch(self, model: ModelConfig, store: TokenStore) -> int:
        """How many tokens a run reads before any comes round again."""
