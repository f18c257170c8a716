"""The frontier as the runs themselves show it, with no law."""

import numpy as np
import pandas as pd

from analysis.arrays import Rows
from analysis.tables.runs import Runs, clusters


def lower_hull(compute: Rows, loss: Rows) -> list[int]:
    """The rows at the corners of the falling, convex boundary under log loss against log compute."""
    x, y = np.log(compute), np.log(loss)
    corners: list[int] = []
    for row in np.lexsort((y, x)):
        if corners and y[row] >= y[corners[-1]]:
            continue
        while len(corners) > 1:
            a, b = corners[-2:]
            if (y[b] - y[a]) * (x[row] - x[a]) < (y[row] - y[a]) * (x[b] - x[a]):
                break
            corners.pop()
        corners.append(row)
    return corners


def best_runs(runs: Runs) -> pd.DataFrame:
    """By rising FLOPs, the runs that none as cheap beats, with seeds averaged.

    Unlike the hull, a line through them does not cut under a curve that stalls and then falls.
    """
    columns = [name for name in ("flops", "loss", "accuracy") if name in runs.frame]
    means = runs.frame.groupby(["params", "tokens"])[columns].mean().reset_index(drop=True)
    best = means.loc[means.groupby(clusters(means.flops.to_numpy())).loss.idxmin()]
    return best[best.loss <= best.loss.cummin()]


def excess_over_hull(compute: Rows, loss: Rows) -> Rows:
    """How far each run's log loss is above the best that its compute has bought."""
    corners = lower_hull(compute, loss)
    return np.log(loss) - np.interp(np.log(compute), np.log(compute[corners]), np.log(loss[corners]))
