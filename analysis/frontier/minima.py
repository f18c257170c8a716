"""Chinchilla's second approach: the minimum of loss against size at each budget."""

from collections.abc import Callable
from typing import Unpack

import numpy as np
import pandas as pd

from analysis.arrays import Rows
from analysis.counts import format_flops
from analysis.errors import AnalysisError
from analysis.frontier.optima import Optima
from analysis.frontier.profiles import COLUMNS, isoflop_profiles, shares_budgets
from analysis.summary import listing
from analysis.tables import Runs, Table, read_runs
from analysis.tables.grid import count_distinct
from analysis.tables.reader import Reading
from analysis.tables.runs import SAME_SIZE, clusters

type Curve = Callable[[Rows], Rows]


def _parabola(log_tokens: Rows, loss: Rows) -> Curve:
    return np.polynomial.Polynomial.fit(log_tokens, loss, 2)


def _akima(log_tokens: Rows, loss: Rows) -> Curve:
    from scipy.interpolate import Akima1DInterpolator  # half a second that most commands do not need

    # A spline through two runs of nearly one size would swing wildly.
    knots = (
        pd.DataFrame({"x": log_tokens, "y": np.log(loss)})
        .groupby(clusters(np.exp(log_tokens), SAME_SIZE))
        .mean()
    )
    spline = Akima1DInterpolator(knots.x.to_numpy(), knots.y.to_numpy())
    return lambda at: np.exp(spline(at, extrapolate=True))


CURVES = {"parabola": _parabola, "akima": _akima}


def trace(profile: pd.DataFrame, method: str) -> pd.DataFrame:
    """The curve through one budget's runs, on a fine grid."""
    log_tokens = np.log(profile.tokens.to_numpy())
    grid = np.linspace(log_tokens.min(), log_tokens.max(), 20_001)
    # Sizes come from the runs themselves, since params need not be FLOPs over 6D.
    log_params = np.polyval(np.polyfit(log_tokens, np.log(profile.params), 1), grid)
    loss = CURVES[method](log_tokens, profile.loss.to_numpy())(grid)
    curve = {
        "flops": profile.flops.iloc[0],
        "params": np.exp(log_params),
        "tokens": np.exp(grid),
        "loss": loss,
    }
    return pd.DataFrame(curve, copy=False)


def has_a_curve(profile: pd.DataFrame) -> bool:
    return count_distinct(profile.tokens.to_numpy(), within=SAME_SIZE) >= 3


def minimum_of(profile: pd.DataFrame, method: str) -> pd.Series | None:
    """The lowest point of one budget's curve, unless that or its lowest run is at an edge."""
    curve = trace(profile, method)
    if any(rows.loss.argmin() in (0, len(rows) - 1) for rows in (profile, curve)):
        return None
    return curve.iloc[curve.loss.argmin()]


def isoflop(table: Table | Runs, method: str = "parabola", **reading: Unpack[Reading]) -> Optima:
    """The best params and tokens at each budget. A minimum at the edge of the sizes run is dropped."""
    if method not in CURVES:
        raise AnalysisError(f"There is no method {method!r}. Choose from {listing(CURVES)}.")
    runs = read_runs(table, **reading).tuned()
    points, dropped = [], {}
    for profile in isoflop_profiles(runs) if len(runs) else []:
        budget = format_flops(profile.flops.iloc[0])
        if not has_a_curve(profile):
            dropped[budget] = "fewer than three sizes"
        elif (found := minimum_of(profile, method)) is not None:
            points.append(found.tolist())
        else:
            dropped[budget] = "minimum at an edge"
    found = pd.DataFrame(points, columns=COLUMNS)
    return Optima(f"IsoFLOP minima ({method})", found, dropped, runs.caveats(), not shares_budgets(runs))
