"""Whether a gap is more than luck. A spread from a few seeds is itself uncertain, hence Student's t."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats


class Noise(NamedTuple):
    deviation: float
    degrees_of_freedom: float

    @classmethod
    def of_gap(cls, *sides: tuple[Any, Any]) -> Self:
        """Between independent means, each a standard error and its degrees of freedom (Welch 1947)."""
        errors, degrees = np.array(sides, dtype=float).T
        variance, doubt = np.sum(errors**2), np.sum(errors**4 / degrees)
        return cls(float(np.sqrt(variance)), float(variance**2 / doubt) if doubt else np.inf)

    def between(self, seeds: int, other_seeds: int) -> Self:
        """Of the gap between two means, where this is the noise of one seed."""
        return self._replace(deviation=self.deviation * np.sqrt(1 / seeds + 1 / other_seeds))

    def margin(self, level: float) -> float:
        """A smaller gap may be luck. NaN without a degree of freedom."""
        return float(stats.t.ppf((1 + level) / 2, self.degrees_of_freedom) * self.deviation)


def larger_error(sampling: Any, seeds: Any) -> tuple[np.ndarray, np.ndarray]:
    """The standard error of each group's mean, from its held-out sample or its `seeds`, and its degrees."""
    sampling, spread = np.asarray(sampling), seeds.sem().to_numpy()
    by_seeds = (spread > sampling) | (np.isnan(sampling) & ~np.isnan(spread))
    return np.where(by_seeds, spread, sampling), np.where(by_seeds, seeds.count() - 1, np.inf)
