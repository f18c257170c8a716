"""The pure functions of training. They know nothing of devices, files or the schedule."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from scaling.model.kernels import Kernels
from scaling.objectives.base import Batch, Loss
from scaling.train.optimizer import Axes, build_optimizer
from scaling.train.run import Recipe
from scaling.train.state import TrainState

type Weights = dict[str, Array]


class Steps:
    def __init__(self, recipe: Recipe, kernels: Kernels) -> None:
        self.objective = recipe.objective
        self._build = lambda seed: self.objective.build(recipe.model, kernels, nnx.Rngs(jax.random.key(seed)))
        self._graph, trainable, frozen = self._split(nnx.eval_shape(lambda: self._build(0)))
        self._paths = {_name(path): path for path, _ in [*trainable, *frozen]}
        self.axes: Axes = {_name(path): getattr(weight, "axes", ()) for path, weight in [*trainable, *frozen]}
        trained_axes = {_name(path): self.axes[_name(path)] for path, _ in trainable}
        self.optimizer = build_optimizer(recipe.optimizer, trained_axes, kernels.dtype)

    def initialize(self, seed: Int[Array, ""]) -> TrainState:
        _, *groups = self._split(self._build(seed))
        weights, frozen = ({_name(path): weight[...] for path, weight in group} for group in groups)
        return TrainState(weights, frozen, self.optimizer.init(weights), self.objective.initial_state())

    def network(self, weights: Weights) -> nnx.Module:
        return nnx.merge(
            self._graph, nnx.from_flat_state({self._paths[name]: w for name, w in weights.items()})
        )

    def evaluate(self, state: TrainState, batch: Batch) -> Loss:
        return self.objective.loss(self.network(state.weights | state.frozen), batch, state.objective)

    def train(
        self, state: TrainState, microbatches: Batch, learning_rate: Float[Array, ""]
    ) -> tuple[TrainState, dict[str, Array]]:
        gradient, loss = self.gradient(state, microbatches)
        direction, optimizer = self.optimizer.update(gradient, state.optimizer, state.weights)
        weights = jax.tree.map(lambda weight, way: weight - learning_rate * way, state.weights, direction)
        state = TrainState(weights, state.frozen, optimizer, self.objective.next_state(state.objective, loss))
        mean = loss.total / _nonzero(loss.weight)
        logged = {name: value for name, value in loss.metrics.items() if not value.ndim}  # XLA drops the rest
        return state, {"loss": mean, "gradient_norm": optax.tree.norm(gradient), **logged}

    def gradient(self, state: TrainState, microbatches: Batch) -> tuple[Weights, Loss]:
        """The gradient of the mean loss over all microbatches, which lie along the leading axis."""

        def summed(weights: Weights, batch: Batch) -> tuple[Array, Loss]:
            loss = self.evaluate(state._replace(weights=weights), batch)
            return loss.total, loss

        @jax.jit  # so that it is traced once, for its shapes and for the scan
        def one(batch: Batch) -> tuple[Weights, Loss]:
            return jax.grad(summed, has_aux=True)(state.weights, batch)

        zeros = optax.tree.zeros_like(jax.eval_shape(one, jax.tree.map(lambda x: x[0], microbatches)))
        sums, _ = jax.lax.scan(
            lambda sums, batch: (optax.tree.add(sums, one(batch)), None), zeros, microbatches
        )
        gradient, loss = sums
        return optax.tree.scale(1 / _nonzero(loss.weight), gradient), loss

    def _split(self, network: nnx.Module) -> tuple[nnx.GraphDef, nnx.FlatState, nnx.FlatState]:
        graph, trainable, frozen = nnx.split(network, self.objective.trainable(), ...)
        return graph, nnx.to_flat_state(trainable), nnx.to_flat_state(frozen)


def _name(path: tuple) -> str:
    return "/".join(map(str, path))


def _nonzero(weight: Float[Array, ""]) -> Float[Array, ""]:
    return jnp.where(weight > 0, weight, 1)
