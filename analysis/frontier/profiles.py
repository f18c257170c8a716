"""Loss against size at equal FLOPs, read from runs or interpolated along their tokens."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from analysis.arrays import Array, Rows
from analysis.tables.runs import Runs, clusters

type Path = Float[np.ndarray, "points 4"]  # COLUMNS, by rising FLOPs

COLUMNS = ["flops", "params", "tokens", "loss"]
SAME_BUDGET = 0.05


def shares_budgets(runs: Runs) -> bool:
    """Whether most runs are at a budget that three sizes or more were trained to."""
    budgets = runs.frame.groupby(clusters(runs["flops"], SAME_BUDGET))
    return bool((budgets.params.transform("nunique") >= 3).mean() >= 0.8)


def isoflop_profiles(runs: Runs) -> list[pd.DataFrame]:
    """A frame for each budget, by size. A sweep that shares no budgets between sizes is interpolated."""
    points = runs.frame[COLUMNS]
    if shares_budgets(runs):
        budget = clusters(runs["flops"], SAME_BUDGET)
    else:
        between = np.geomspace(runs["flops"].min(), runs["flops"].max(), 14)[1:-1]
        points = at_budgets(paths(points, clusters(runs["params"])), between)
        budget = points.flops.to_numpy()
    points = points.assign(flops=points.flops.groupby(budget).transform("median"))
    means = points.groupby(["flops", "params"], as_index=False).mean()
    return [profile.reset_index(drop=True) for _, profile in means.groupby("flops")]


def paths(points: pd.DataFrame, labels: Array) -> list[Path]:
    """The points of each label, with those of equal FLOPs averaged."""
    means = points[COLUMNS].assign(label=labels).groupby(["label", "flops"], as_index=False).mean()
    return np.split(means[COLUMNS].to_numpy(), np.flatnonzero(np.diff(means.label)) + 1)


def at_budgets(paths: list[Path], budgets: Rows) -> pd.DataFrame:
    """Where each path of one size crosses each budget, by interpolating logarithms."""
    crossings, log_budgets = [], np.log(budgets)
    for path in paths:
        flops, *others = np.log(path).T
        inside = (log_budgets >= flops[0] - 1e-9) & (log_budgets <= flops[-1] + 1e-9)
        at = [np.exp(np.interp(log_budgets[inside], flops, column)) for column in others]
        crossings.append(np.column_stack([budgets[inside], *at]))
    return pd.DataFrame(np.vstack(crossings), columns=COLUMNS)
