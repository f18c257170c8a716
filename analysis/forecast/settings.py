"""Every constant of the forecast. benchmarks/forecast_holdout.py measures how much their choice matters."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    # Beliefs about language models, as (centre, standard deviation). Exponents are log-normal.
    frontier_exponent: tuple[float, float] = (0.14, 0.25)  # of the reducible loss in compute
    exponent_ratio: tuple[float, float] = (1.0, 0.3)  # of the exponents of N and D
    coupling: tuple[float, float] = (0.5, 0.8)  # k of the coupled law
    floor: tuple[float, float] = (0.6, 0.2)  # as a share of the table's best losses
    # However many runs a sweep has, they share one recipe's quirks, and count as about this many.
    most_runs: float = 10

    # How far a run may stray from the law, in units of the noise of the largest runs.
    smooth_departure: float = 3.0  # shared with runs nearby ...
    departure_length: float = 2.0  # ... within this distance in log N and log D
    size_departure: float = 0.5  # shared by the runs of one size
    small_run_exponent: float = 0.15  # all of these grow as a power of how much smaller the run is ...
    frontier_width: float = 0.04  # ... and with its log loss above the frontier, in units of this

    # Parts of the 90% half-width in log loss, beside the noise of a run. They add in quadrature.
    coefficient_share: float = 0.8  # times the standard error that the coefficients give
    drift: float = 0.011  # for each e-fold of compute beyond the table
    backtest_share: float = 0.6  # times the backtest's error for each e-fold
    drift_without_backtest: float = 0.016
    size_drift: float = 0.1  # as `drift`, for the best size of a budget, in log params
