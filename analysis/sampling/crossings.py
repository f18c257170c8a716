"""Where a small model that samples more beats one sample of a large one, among the measured points."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from analysis.sampling.model_curves import ModelCurves
from analysis.sampling.samples import Samples


def crossings(points: pd.DataFrame, models: Mapping[str, ModelCurves]) -> pd.DataFrame:
    """For each model and method, the best rival of fewer parameters that costs no more than one sample.

    A rival must be behind with one sample, or its lead is owed to training. Its whole interval must lie
    above the large model's accuracy, since the best of many noisy points is often ahead by luck. The large
    model's one sample is its greedy reply, if that is known and better.
    """
    sampled = {name: model for name, model in models.items() if model.draws.ordinary}
    measured = points[~points.forecast & (points.k > 1) & points.model.isin(list(sampled))]
    measured = measured[np.array([_counts(models[row.model], row) for _, row in measured.iterrows()], bool)]
    measured = measured[["model", "method", "k", "accuracy", "low", "high", "flops"]]
    found = [measured[:0].assign(large="", large_accuracy=0.0, large_flops=0.0)]
    for name, large in sampled.items():
        once = max(filter(None, [large.samples, large.draws.greedy]), key=lambda own: own.one_sample.mean())
        accuracy, flops = once.one_sample.mean(), float(once.price.flops(np.array(1)))
        smaller = [other for other, small in sampled.items() if _is_rival(small.samples, large.samples)]
        rivals = measured[
            measured.model.isin(smaller) & (measured.flops <= flops) & (measured.low > accuracy)
        ]
        best = rivals.loc[rivals.groupby("method", sort=False).accuracy.idxmax()]
        found.append(best.assign(large=name, large_accuracy=accuracy, large_flops=flops))
    return pd.concat(found, ignore_index=True)


def _counts(model: ModelCurves, point: pd.Series) -> bool:
    """Not if guessing would do as well, or if it is a search on other problems."""
    if point.method == "search":
        return _same_problems(model.draws.searches[point.k], model.samples)
    return not (point.method == "pass" and model.chance and point.low <= model.chance.accuracy(point.k))


def _same_problems(one: Samples, other: Samples) -> bool:
    return np.array_equal(np.asarray(one.problem_ids), np.asarray(other.problem_ids))


def _is_rival(small: Samples, large: Samples) -> bool:
    return (
        small.training.params < large.training.params
        and small.settings == large.settings
        and _same_problems(small, large)
        and (small.c / small.n).mean() < (large.c / large.n).mean()
    )
