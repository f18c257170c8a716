"""Chinchilla's first approach: the lower envelope of training curves."""

from typing import Unpack

import numpy as np
import pandas as pd

from analysis.counts import format_flops
from analysis.errors import AnalysisError
from analysis.frontier.optima import Optima
from analysis.frontier.profiles import Path, at_budgets, paths
from analysis.tables import Runs, Table
from analysis.tables.reader import Reading, read_curves


def training_paths(curves: Runs) -> list[Path]:
    """Each run's points in order. Without run names, each size is one run."""
    return paths(curves.frame, curves.frame.groupby(["params", "curve"]).ngroup().to_numpy())


def envelope(curves: Table | Runs, **reading: Unpack[Reading]) -> Optima:
    """For each size, the middle of the range of FLOPs in which its curves are the lowest of all.

    The range of the smallest and of the largest winner is open on one side, so those two are dropped.
    """
    curves = read_curves(curves, **reading)
    if not len(curves):
        raise AnalysisError(f"The table of curves has no usable rows. {' '.join(curves.caveats())}")
    budgets = np.geomspace(curves["flops"].min(), curves["flops"].max(), 1500)
    crossings = at_budgets(training_paths(curves), budgets).round({"params": 6})
    by_budget = crossings.groupby("flops")
    crossings["contested"] = (crossings.params > by_budget.params.transform("min")) & (
        crossings.params < by_budget.params.transform("max")
    )
    winners = crossings.loc[by_budget.loss.idxmin()]
    points, dropped = [], {}
    for _, reign in winners.groupby("params"):
        middle = reign.iloc[len(reign) // 2]
        if middle.contested:
            points.append(middle.drop("contested"))
        else:
            dropped[format_flops(middle.flops)] = "minimum at an edge"
    frame = pd.DataFrame(points, dtype=float).reset_index(drop=True)
    return Optima("Envelope of training curves", frame, dropped, curves.caveats())
