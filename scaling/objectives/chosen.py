"""The places of a row that an encoder is asked about."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key, Shaped

type Keys = Key[Array, " rows"]
type Allowed = Bool[Array, "rows time"]


class Chosen(NamedTuple):
    places: Int[Array, "rows most"]
    real: Bool[Array, "rows most"]  # false where a row has fewer than the most

    @classmethod
    def draw(cls, keys: Keys, allowed: Allowed, counts: Int[Array, " rows"], most: int) -> Self:
        """So many allowed places of each row, every set of them as likely as any other."""
        lots = jax.vmap(lambda key: jax.random.uniform(key, allowed.shape[1:]))(keys)
        places = jnp.argsort(jnp.where(allowed, lots, jnp.inf))[:, :most]
        return cls(places, jnp.arange(most) < jnp.minimum(counts, allowed.sum(1))[:, None])

    @classmethod
    def share(cls, keys: Keys, allowed: Allowed, rate: float) -> Self:
        """The same number in every full row, as in BERT's own code, so that the head's shape is fixed."""
        time = allowed.shape[1]
        most = how_many(time, rate)
        return cls.draw(keys, allowed, (most * allowed.sum(1) + time - 1) // time, most)

    def of(self, x: Shaped[Array, "rows time *rest"]) -> Shaped[Array, "rows most *rest"]:
        return jax.vmap(lambda row, places: row[places])(x, self.places)

    def put(self, x: Shaped[Array, "rows time"], values: Array | int) -> Shaped[Array, "rows time"]:
        values = jnp.where(self.real, values, self.of(x))
        return jax.vmap(lambda row, places, new: row.at[places].set(new))(x, self.places, values)


def how_many(time: int, rate: float) -> int:
    return max(1, round(time * rate))


def split_each(keys: Keys, parts: int) -> Key[Array, "parts rows"]:
    return jax.vmap(lambda key: jax.random.split(key, parts), out_axes=1)(keys)
