"""In-context learning: accuracy against shots and size, its gain over shuffled labels, and its law."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from analysis.errors import AnalysisError
from analysis.fitting.procedure import fit
from analysis.fitting.result import Fit
from analysis.stages.finding import Finding, Questions
from analysis.stages.groups import comparable
from analysis.stages.in_context import plots
from analysis.stages.in_context.cells import MODEL, cells_of
from analysis.summary import Block, format_range, listing, records

NEEDED = ["params", "loss", "accuracy", "questions", "shots"]
AXES = re.compile(r" (shots=\d+|shuffled=True|allow_fewer=True)")
DOUBTS = {
    "fewer_shots": "were shown fewer shots than their row says",
    "left_out": "were left out for their length",
    "cut_off": "had their reply cut off, which counts as wrong",
    "ties": "had a wrong choice tie with the right one, which counts as wrong",
}
percent = "{:.1%}".format


@dataclass(frozen=True, repr=False, eq=False)
class InContextLearning(Finding):
    title: str
    cells: pd.DataFrame  # for each model and number of shots; the control's columns begin with `control_`
    law: Fit | str  # or why there is none
    doubts: list[str]

    @property
    def longest(self) -> pd.DataFrame:
        """The cells of each size's longest run."""
        models = self.cells[MODEL].sort_values(MODEL).drop_duplicates(["family", "params"], keep="last")
        return models.merge(self.cells, on=MODEL)

    def summary(self) -> list[Block]:
        cells = self.longest
        table = {"model": cells.model, "shots": cells.shots, "accuracy": _estimates(cells, "")}
        if cells.control_accuracy.notna().any():
            table["shuffled labels"] = _estimates(cells, "control_")
            table["gain"] = _estimates(cells, "gain_")
        for header, name in (("chance", "chance"), ("best possible", "bayes_accuracy")):
            if cells[name].notna().any():
                table[header] = cells[name].map(percent, na_action="ignore").fillna("")
        asked = np.fmax(cells.questions, cells.control_questions).max()
        method = (
            f"Each size's longest run, on {asked:,.0f} questions. The 95% intervals are for "
            "other questions like these, and leave out the luck of training. Seeds are averaged."
        )
        law = [self.law] if isinstance(self.law, str) else [self._law_lead(), *self.law.summary()]
        return [self._verdict(), pd.DataFrame(table), method, *self.doubts, *law]

    def _verdict(self) -> str:
        paired = self.longest.dropna(subset="gain_accuracy").query("shots > 0")
        if paired.empty:
            return (
                "These rows cannot tell learning from the labels from learning the format: "
                "that takes shots both with and without objective.shuffled."
            )
        most = paired[paired.shots == paired.shots.max()]
        groups = {
            "is beyond noise": most.gain_low > 0,
            "is within noise": (most.gain_low <= 0) & (most.gain_high >= 0),
            "is a loss, beyond noise,": most.gain_high < 0,
        }
        parts = [f"{said} for {listing(most.model[own])}" for said, own in groups.items() if own.any()]
        return f"At {paired.shots.max()} shots, the gain over shuffled labels {'; it '.join(parts)}."

    def _law_lead(self) -> str:
        return f"Accuracy from the loss on the answers, for every model at {self.cells.shots.max()} shots:"

    def to_dict(self) -> dict[str, Any]:
        law = None if isinstance(self.law, str) else self.law.to_dict()
        return {
            "accuracies": records(self.cells),
            "verdict": self._verdict(),
            "law": law,
            "notes": self.doubts,
        }

    def figures(self) -> dict[str, Callable[[Axes], Axes]]:
        figures = {
            "Accuracy against shots, for each size's longest run": lambda ax: plots.by_shots(self.longest, ax)
        }
        if self.cells.params.nunique() > 1:
            caption = f"Accuracy against size and training tokens, at {self.cells.shots.max()} shots"
            figures[caption] = lambda ax: plots.by_size(self.cells, ax)
        if isinstance(law := self.law, Fit):
            figures["Accuracy against the loss on the right answers"] = lambda ax: plots.by_loss(
                self.cells, law, ax
            )
        return figures


def find(rows: pd.DataFrame, questions: Questions) -> list[Finding]:
    """A finding for each set of questions and each way of scoring them."""
    rows = rows.loc[rows.kind == "in_context"].dropna(subset=NEEDED)
    rows = rows.assign(shots=rows.shots.astype(int), scoring=rows.objective.str.replace(AXES, "", regex=True))
    return [
        InContextLearning(f"In-context learning{where}", cells_of(own), _law(own), _doubts(own))
        for where, own in comparable(rows, ["corpus", "scoring"]).items()
    ]


def _law(rows: pd.DataFrame) -> Fit | str:
    own = rows.loc[~rows.shuffled & (rows.shots == rows.shots.max())]
    if own.tokenizer.nunique() > 1:
        return "No law of accuracy is fitted: losses of different tokenizers cannot share one."
    chance = own.chance.mean()
    pin = {} if pd.isna(chance) else {"chance": float(chance)}
    if (needed := 5 - len(pin)) > own.loss.nunique():
        return f"The law of accuracy takes {needed} models, and the most shots have {own.loss.nunique()}."
    try:
        return fit(own.filter(["run", "params", "loss", "accuracy"]), "accuracy-sigmoid", pin=pin)
    except AnalysisError as error:
        return f"No law of accuracy is fitted. {error}"


def _doubts(rows: pd.DataFrame) -> list[str]:
    return [
        f"In {(rows[name] > 0).sum()} of {len(rows)} rows, up to {rows[name].max():,.0f} questions {what}."
        for name, what in DOUBTS.items()
        if (rows[name] > 0).any()
    ]


def _estimates(cells: pd.DataFrame, prefix: str) -> list[str]:
    columns = cells[[prefix + part for part in ("accuracy", "low", "high")]].to_numpy(float)
    return [
        "" if np.isnan(at) else f"{percent(at)} ({format_range(*ends, show=percent)})"
        for at, *ends in columns
    ]
