"""Low-rank adapters (Hu et al. 2022): a frozen matrix W acts as W + scale A B, and only A and B train."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field

from scaling.config import Amount, Config, Count, Several
from scaling.errors import UserError
from scaling.model.config import ModelConfig
from scaling.model.kernels import Kernels, products_in
from scaling.model.network import Network, blank_network

type Target = Literal["query", "key", "value", "output", "gate", "up", "down"]
type Weights = dict[str, Array]

EVERY_TARGET = ("query", "key", "value", "output", "gate", "up", "down")


class Adapted(nnx.Module):
    """Stands in for a linear layer of a block, whose weights keep their names."""

    def __init__(self, layer: nnx.Linear, lora: "Lora", rngs: nnx.Rngs) -> None:
        self.kernel, self.bias, self.dtype, self.scale = layer.kernel, layer.bias, layer.dtype, lora.scale
        (layers, inputs, outputs), (source, target) = layer.kernel.shape, layer.kernel.axes
        first = jax.random.uniform(rngs.params(), (layers, inputs, lora.rank), minval=-1) * inputs**-0.5
        self.lora_in = nnx.LoRAParam(first, axes=(source, "rank"))
        self.lora_out = nnx.LoRAParam(jnp.zeros((layers, lora.rank, outputs)), axes=("rank", target))

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        own = (x, self.kernel[...], self.lora_in[...], self.scale * self.lora_out[...])
        x, kernel, narrow, widen = (array.astype(self.dtype) for array in own)
        y = x @ kernel + x @ narrow @ widen
        return y if self.bias is None else y + self.bias[...].astype(self.dtype)


class Matrix(NamedTuple):
    """A linear layer of the blocks, in all layers at once."""

    path: tuple
    layer: nnx.Linear

    @property
    def reads_source(self) -> bool:
        """Whether it multiplies an encoder's tokens, and not the decoder's."""
        return self.path[0] == "encoder" or self.path[-2:] in (("crossing", "key"), ("crossing", "value"))


class Lora(Config):
    rank: Annotated[Count, Field(le=4096)]
    alpha: Amount = 32.0  # with a scale of alpha / rank, the best rate hardly moves with the rank
    targets: Annotated[Several[Target], Field(min_length=1)] = EVERY_TARGET

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(self, network: Network, rngs: nnx.Rngs) -> None:
        for path, layer in list(self._targeted(network)):
            owner = network
            for name in path[:-1]:
                owner = getattr(owner, name)
            setattr(owner, path[-1], Adapted(layer, self, rngs))

    def merged(self, weights: Weights) -> Weights:
        """Of a plain network that computes the same."""
        plain = {name: weight for name, weight in weights.items() if "/lora_" not in name}
        for layer in (name.removesuffix("/lora_in") for name in weights if name.endswith("/lora_in")):
            with products_in("float32"):
                change = self.scale * weights[f"{layer}/lora_in"] @ weights[f"{layer}/lora_out"]
            plain[f"{layer}/kernel"] = plain[f"{layer}/kernel"] + change
        return plain

    def sizes(self, model: ModelConfig) -> list[tuple[bool, int, int]]:
        """For each linear layer of the blocks: whether it reads a source, its weights, and its adapter's."""
        network = blank_network(model, Kernels())
        targeted = {matrix.path for matrix in self._targeted(network)}
        if not targeted:
            raise UserError(f"This model has none of the lora.targets {', '.join(self.targets)}.")
        return [
            (matrix.reads_source, layers * rows * columns, layers * self.rank * (rows + columns) * adapted)
            for matrix in _matrices(network)
            for (layers, rows, columns), adapted in [(matrix.layer.kernel.shape, matrix.path in targeted)]
        ]

    def _targeted(self, network: Network) -> Iterator[Matrix]:
        return (matrix for matrix in _matrices(network) if matrix.path[-1] in self.targets)


def _matrices(network: Network) -> Iterator[Matrix]:
    found = nnx.iter_modules(network)
    return (Matrix(path, own) for path, own in found if "blocks" in path and isinstance(own, nnx.Linear))
