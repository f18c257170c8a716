"""A study's loss by position in the context, for one run of each variant."""

import pandas as pd

from analysis.tables.files import Table
from analysis.tables.folder import read_in_study

TEXT = ["corpus", "tokenizer", "context"]  # losses that agree in these were measured on the same windows
EQUAL_FLOPS = 1.15  # budgets that are meant to be equal differ a little, since steps are whole


def read_positions(study: Table) -> list[pd.DataFrame]:
    """For each text, the reference and each variant's best run within the FLOPs that all reach."""
    stretches = read_in_study(study, "positions.csv")
    if stretches.empty:
        return []
    runs = read_in_study(study, "runs.csv")[["run", "variant", "flops", "loss"]]
    runs = runs.assign(number=pd.factorize(runs.variant)[0])  # which gives a variant its look in every figure
    stretches = stretches.merge(runs.rename(columns={"loss": "run_loss"}), how="left", on=["run", "variant"])
    chosen = (_comparable(own) for _, own in stretches.groupby(TEXT, sort=False))
    return [own for own in chosen if (own.role == "fit").any()]


def read_references(study: Table) -> pd.DataFrame:
    """The n-gram model's scores on each text."""
    return read_in_study(study, "reference.csv")


def _comparable(stretches: pd.DataFrame) -> pd.DataFrame:
    fitted = stretches[stretches.role == "fit"].dropna(subset="run_loss")
    within = fitted[fitted.flops <= EQUAL_FLOPS * fitted.groupby("variant").flops.max().min()]
    best = within[within.run_loss == within.groupby("variant").run_loss.transform("min")]
    return pd.concat([best.sort_values("number", kind="stable"), stretches[stretches.role == "reference"]])
