"""Where a small model that samples more beats one sample of a large one, among the measured points."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from analysis.sampling.model_curves import ModelCurves
from analysis.sampling.samples import Samples


def crossings(points: pd.DataFrame, models: Mapping[str, ModelCurves]) -> pd.DataFrame:
    """For each model and method, the best rival of fewer parameters that costs no more than one sample.

    A rival must be behind with one reply, or its lead is owed to training. Its whole interval must lie
    above the large model's accuracy, since the best of many noisy points is often ahead by luck.
    """
    sampled = {name: model for name, model in models.items() if model.draws.ordinary}
    drawn = [sampled_points(model).assign(model=name) for name, model in sampled.items() if len(model.points)]
    measured = pd.concat(drawn or [points[:0]], ignore_index=True)
    measured = measured[["model", "method", "k", "accuracy", "low", "high", "flops"]]
    found = [measured[:0].assign(large="", large_accuracy=0.0, large_flops=0.0)]
    for name, large in sampled.items():
        accuracy, flops = large.reply_accuracy, large.reply_flops
        smaller = [other for other, small in sampled.items() if is_rival(small, large)]
        rivals = measured[
            measured.model.isin(smaller) & (measured.flops <= flops) & (measured.low > accuracy)
        ]
        best = rivals.loc[rivals.groupby("method", sort=False).accuracy.idxmax()]
        found.append(best.assign(large=name, large_accuracy=accuracy, large_flops=flops))
    return pd.concat(found, ignore_index=True)


def sampled_points(model: ModelCurves) -> pd.DataFrame:
    """The measured points of several samples that may be held against another model."""
    points = model.points[~model.points.forecast & (model.points.k > 1)]
    return points[np.array([_counts(model, row) for _, row in points.iterrows()], bool)]


def _counts(model: ModelCurves, point: pd.Series) -> bool:
    """Not if guessing would do as well, or if it is a search on other problems."""
    if point.method == "search":
        return _same_problems(model.draws.searches[point.k], model.samples)
    return not (point.method == "pass" and model.chance and point.low <= model.chance.accuracy(point.k))


def _same_problems(one: Samples, other: Samples) -> bool:
    return np.array_equal(np.asarray(one.problem_ids), np.asarray(other.problem_ids))


def is_rival(small: ModelCurves, large: ModelCurves) -> bool:
    return (
        small.samples.training.params < large.samples.training.params
        and small.samples.settings == large.samples.settings
        and _same_problems(small.samples, large.samples)
        and small.reply_accuracy < large.reply_accuracy
    )
