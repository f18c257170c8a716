"""All that a stack and the accounting know about a block."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from flax import nnx

from scaling.model.attention import View
from scaling.model.config import Architecture, ModelConfig
from scaling.model.head_loss import Hidden
from scaling.model.kernels import Kernels


class BlockCounts(NamedTuple):
    weights: int
    matrices: int  # the entries that multiply each token
    per_pair: int  # multiplications for each pair of query and key


class Block(nnx.Module):
    architectures: ClassVar[tuple[Architecture, ...]] = ("decoder", "encoder", "encoder-decoder")

    def __init__(self, config: ModelConfig, kernels: Kernels, rngs: nnx.Rngs, crossing: bool) -> None:
        """A `crossing` block also attends to an encoder, with weights that `counts` leaves out."""
        self.config = config

    @abstractmethod
    def __call__(self, x: Hidden, view: View) -> Hidden: ...

    @staticmethod
    @abstractmethod
    def counts(config: ModelConfig) -> BlockCounts: ...

    def residual(
        self, x: Hidden, norm: Callable[[Hidden], Hidden], branch: Callable[[Hidden], Hidden]
    ) -> Hidden:
        return x + branch(norm(x)) if self.config.norm_position == "before" else norm(x + branch(x))
