"""What a study folder holds beside its runs: training curves, and the forecasts stored for check runs."""

from pathlib import Path

import numpy as np
import pandas as pd

from analysis.tables.files import Table
from analysis.tables.runs import Runs
from analysis.tables.selection import RATE_CHECK

SCALE_AND_LOSS = ["params", "tokens", "flops", "loss"]
CHECK_NUMBERS = [*SCALE_AND_LOSS, "forecast", "forecast_low", "forecast_high"]
CHECK_COLUMNS = ["run", "variant", "role", "status", *CHECK_NUMBERS]


def is_study(table: Table) -> bool:
    return not isinstance(table, pd.DataFrame) and Path(table).is_dir()


def _read(table: Table, name: str, columns: list[str]) -> pd.DataFrame:
    """Empty if the table is no study folder, or has no such file."""
    text = pd.DataFrame()
    if (
        not isinstance(table, pd.DataFrame)
        and (path := Path(table) / name).is_file()
        and path.stat().st_size > 1
    ):
        text = pd.read_csv(path, dtype=str, keep_default_na=False)
    text = text.reindex(columns=columns, fill_value="")
    numbers = [column for column in columns if column in CHECK_NUMBERS]
    return text.assign(
        **{column: pd.to_numeric(text[column], errors="coerce").astype(float) for column in numbers}
    )


def study_curves(table: Table, runs: Runs, with_left_out: bool = False) -> Runs | None:
    """The training curves of these runs."""
    points = _read(table, "curves.csv", ["run", *SCALE_AND_LOSS]).rename(columns={"run": "curve"})
    left_out = [row["run"] for row in runs.left_out if with_left_out and row["reason"] != RATE_CHECK]
    names = [*runs["curve"], *left_out]
    numbers = points[SCALE_AND_LOSS].to_numpy()
    usable = points.curve.isin(names) & (np.isfinite(numbers) & (numbers > 0)).all(axis=1)
    return Runs(points[usable]) if usable.any() else None


def study_checks(table: Table, runs: Runs) -> pd.DataFrame:
    """The check runs that were left out of `runs`, each with the forecast stored before it trained."""
    rows = _read(table, "runs.csv", CHECK_COLUMNS)
    checks = rows[(rows.role == "check") & rows.run.isin([row["run"] for row in runs.left_out])]
    return checks.assign(loss=checks.loss.where(checks.status == "done")).reset_index(drop=True)
