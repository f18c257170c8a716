"""From the reward of a whole reply to what each of its tokens was worth."""

import numpy as np
from jaxtyping import Bool, Float

type PerToken = Float[np.ndarray, "rows time"]
type Scored = Bool[np.ndarray, "rows time"]


def token_rewards(rewards: Float[np.ndarray, " rows"], penalties: PerToken, scored: Scored) -> PerToken:
    """Every token of a reply pays its penalty, and the last earns the reward."""
    last = scored & ~np.pad(scored[:, 1:], [(0, 0), (0, 1)])
    return rewards[:, None] * last - penalties * scored


def generalized_advantages(rewards: PerToken, values: PerToken, scored: Scored, decay: float) -> PerToken:
    """Schulman et al. 2016, with their lambda as `decay`. Nothing is discounted, or earned after a reply."""
    values = values * scored
    advantages = rewards + np.pad(values[:, 1:], [(0, 0), (0, 1)]) - values
    for place in reversed(range(scored.shape[1] - 1)):
        advantages[:, place] += decay * advantages[:, place + 1]
    return advantages * scored


def whitened(advantages: PerToken, scored: Scored) -> PerToken:
    own = advantages[scored]
    return (advantages - own.mean()) / (own.std() + 1e-6) * scored
