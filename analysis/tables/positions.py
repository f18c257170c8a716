"""A study's loss by position in the context, for one run of each variant."""

from pathlib import Path

import pandas as pd

from analysis.errors import AnalysisError
from analysis.tables.files import Table
from analysis.tables.folder import is_study

TEXT = ["corpus", "tokenizer", "context"]  # losses that agree in these were measured on the same windows
LABELS = dict.fromkeys(["run", "variant", "role", "corpus", "tokenizer"], str)
EQUAL_FLOPS = 1.15  # budgets that are meant to be equal differ a little, since steps are whole


def read_positions(study: Table) -> list[pd.DataFrame]:
    """For each text, the reference and each variant's best run within the FLOPs that all reach."""
    stretches = _read(study, "positions.csv")
    if stretches.empty:
        return []
    runs = _read(study, "runs.csv")[["run", "variant", "flops", "loss"]]
    runs = runs.assign(number=pd.factorize(runs.variant)[0])  # which gives a variant its look in every figure
    stretches = stretches.merge(runs.rename(columns={"loss": "run_loss"}), how="left", on=["run", "variant"])
    chosen = (_comparable(own) for _, own in stretches.groupby(TEXT, sort=False))
    return [own for own in chosen if (own.role == "fit").any()]


def read_references(study: Table) -> pd.DataFrame:
    """The n-gram model's scores on each text."""
    return _read(study, "reference.csv")


def _comparable(stretches: pd.DataFrame) -> pd.DataFrame:
    fitted = stretches[stretches.role == "fit"].dropna(subset="run_loss")
    within = fitted[fitted.flops <= EQUAL_FLOPS * fitted.groupby("variant").flops.max().min()]
    best = within[within.run_loss == within.groupby("variant").run_loss.transform("min")]
    return pd.concat([best.sort_values("number", kind="stable"), stretches[stretches.role == "reference"]])


def _read(study: Table, name: str) -> pd.DataFrame:
    if not is_study(study) or not (path := Path(str(study), name)).is_file():
        return pd.DataFrame()
    try:
        table = pd.read_csv(path, dtype=LABELS, keep_default_na=False, na_values=[""])  # pyright: ignore
    except ValueError as error:
        raise AnalysisError(f"{path} is damaged. A sweep writes it again.") from error
    return table
