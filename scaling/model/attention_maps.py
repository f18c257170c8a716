"""Where each token looks. The model runs as it always does, on kernels that take notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Float, PyTree

from scaling.model.attention_kernels import Bias, Keys, Queries, shares_of
from scaling.model.config import ModelConfig
from scaling.model.kernels import Kernels
from scaling.model.language_model import Arrays
from scaling.model.network import Network

type Layers = list[Float[np.ndarray, "heads queries keys"]]


@dataclass(frozen=True)
class Recorder(Kernels):
    seen: Layers = field(default_factory=list, compare=False)

    def attend(self, query: Queries, key: Keys, value: Keys, causal: bool, bias: Bias | None) -> Queries:
        shares = rearrange(shares_of(query, key, causal, bias), "1 kv group q k -> (kv group) q k")
        self.seen.append(np.asarray(shares))
        return super().attend(query, key, value, causal, bias)

    def through_layers[X](self, block: Callable[[X, PyTree], X], x: X, layers: PyTree) -> X:
        """Inside a scan there would be no numbers to note."""
        for layer in range(len(jax.tree.leaves(layers)[0])):
            x = block(x, jax.tree.map(itemgetter(layer), layers))
        return x


def attention_maps(
    config: ModelConfig, weights: Arrays, tokens: Sequence[int], target: Sequence[int] = ()
) -> dict[str, Layers]:
    """Under "self", those among `tokens`. If a decoder reads a `target`, also "decoder" and "cross"."""
    kernels, text = Recorder(), jnp.array([tokens])
    graph, blank = nnx.split(nnx.eval_shape(lambda: Network(config, kernels, nnx.Rngs(0))))
    own = {path: weights["/".join(map(str, path))] for path, _ in nnx.to_flat_state(blank)}
    network = nnx.merge(graph, nnx.from_flat_state(jax.tree.map(jnp.float32, own)))
    with jax.default_matmul_precision("highest"):
        if config.architecture != "encoder-decoder":
            network(text)
            return {"self": kernels.seen}
        source = network.encode(text)
        if not target:
            return {"self": kernels.seen}
        network(jnp.array([target]), source=source)
    encoder, decoder = kernels.seen[: config.depth], kernels.seen[config.depth :]
    return {"self": encoder, "decoder": decoder[::2], "cross": decoder[1::2]}
