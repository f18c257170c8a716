"""How the damage of rounding grows with a parent's tokens and falls with its size (Kumar et al. 2024)."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis.arrays import Array, PerFit, Rows
from analysis.errors import AnalysisError
from analysis.fitting.procedure import fit
from analysis.fitting.resampling import LEVEL
from analysis.fitting.result import Fit
from analysis.laws.law import ANY, SCALE, Draw, Law, decay, typical
from analysis.summary import format_range, json_safe
from analysis.tables import Runs

EXPONENTS = {"gamma_D": "tokens", "gamma_N": "params"}
LEAST_RISE = 1e-3  # in nats; below it, rounding is about as likely to help as to harm


def _evaluate(params: Array, tokens: Array, C: Array, gamma_D: Array, gamma_N: Array) -> Array:
    return C * decay(tokens, -gamma_D) * decay(params, gamma_N)


def _guess(draw: Draw, loss: Rows, params: Rows, tokens: Rows) -> dict[str, PerFit]:
    gamma_D, gamma_N = draw("gamma_D", 0, 1), draw("gamma_N", 0, 1)
    scale = typical(loss) * typical(params) ** gamma_N / typical(tokens) ** gamma_D
    return {"C": scale, "gamma_D": gamma_D, "gamma_N": gamma_N}


DEGRADATION = Law(
    "degradation",
    "C D^gamma_D / N^gamma_N",
    ("params", "tokens"),
    {"C": SCALE, "gamma_D": ANY, "gamma_N": ANY},
    _evaluate,
    _guess,
    objective="log-squares",
)


class Exponents(NamedTuple):
    label: str
    found: dict[str, tuple[float, float, float]]  # each exponent that is determined, and its interval
    lacking: str = ""  # why the others are not

    def sentence(self) -> str:
        if not self.found:
            return f"At {self.label}, no exponents are given: {self.lacking}."
        each = (
            f"{name} = {value:.2f} ({low:.2f} to {high:.2f})"
            for name, (value, low, high) in self.found.items()
        )
        return (
            f"At {self.label}, the rise is fitted as {DEGRADATION.formula}, for N parameters trained on D "
            f"tokens, with {' and '.join(each)} at {LEVEL:.0%}{'; ' if self.lacking else ''}{self.lacking}."
        )

    def to_dict(self) -> dict[str, Any]:
        found = {
            name: dict(zip(("value", "low", "high"), own, strict=True)) for name, own in self.found.items()
        }
        return json_safe({"of": self.label, **found, "lacking": self.lacking})


def fit_exponents(rows: pd.DataFrame, label: str) -> Exponents:
    """`rows` are of one family of parents, packed in one way."""
    runs = pd.DataFrame({"tokens": rows.parent_tokens, "loss": rows.rise}).join(
        rows[["run", "trunk", "params"]]
    )
    if runs.loss.isna().all():
        return Exponents(label, {}, "no loss on the same data is there to compare with; add bits: 16")
    if (runs := runs.dropna().query("tokens > 0")).empty:
        return Exponents(label, {}, "the parents' training tokens are not known")
    # To leave out only the rows that did not rise would flatten the law.
    if runs.loss.min() <= 0 or runs.loss.median() < LEAST_RISE:
        changes = format_range(runs.loss.min(), runs.loss.max(), "{:+.4f}".format)
        return Exponents(
            label, {}, f"the loss changes by {changes}, and does not clearly rise for every parent"
        )
    fixed = {
        name: 0.0 for name, quantity in EXPONENTS.items() if runs[quantity].max() < 1.1 * runs[quantity].min()
    }
    try:
        law = fit(Runs(runs.reset_index(drop=True)), DEGRADATION, pin=fixed)
    except AnalysisError:
        return Exponents(label, {}, "there are too few sizes and budgets")
    found = {name: _estimate(law, name) for name in EXPONENTS if name not in fixed}
    found = {name: own for name, own in found.items() if np.isfinite(own).all()}
    left = " or ".join(name for name in EXPONENTS if name not in found)
    return Exponents(label, found, left and f"these sizes and budgets do not determine {left}")


def _estimate(law: Fit, name: str) -> tuple[float, float, float]:
    return law.coefficients[name], *law.intervals[name]
