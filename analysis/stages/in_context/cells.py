"""Accuracy for each model and number of shots, beside that of its control."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from scipy.special import ndtri

from analysis.counts import format_count

Z = float(ndtri(0.975))
MEANS = ["loss", "accuracy", "chance", "bayes_accuracy", "fewer_shots", "left_out", "cut_off", "ties"]
MODEL = ["family", "params", "parent_tokens"]
CELL = [*MODEL, "shots"]
PACKING = {"bits": " at {:g} bits", "group": " in groups of {:g}"}
SETTINGS = {"precision": " in {}", "context": " with a context of {:g}"}


def cells_of(rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` answer the same questions, so more seeds do not narrow an interval."""
    rows = _told_apart(rows)
    keys: list[Hashable] = [*CELL, "way"]

    def side(own: pd.DataFrame) -> pd.DataFrame:
        means = own.groupby(keys, dropna=False)[[*MEANS, "questions"]].mean().reset_index()
        share, weight = means.accuracy, Z**2 / means.questions  # Wilson's interval
        centre, reach = share + weight / 2, np.sqrt(weight * share * (1 - share) + weight**2 / 4)
        return means.assign(low=(centre - reach) / (1 + weight), high=(centre + reach) / (1 + weight))

    names = {name: f"control_{name}" for name in ("accuracy", "low", "high", "questions")}
    # A lone control serves every stage. Of several, each serves only its own.
    shared = [*CELL, "way"] if any(rows.way[rows.shuffled]) else CELL
    control = side(rows.loc[rows.shuffled]).loc[:, [*shared, *names]].rename(columns=names)
    cells = side(rows.loc[~rows.shuffled]).merge(control, on=shared, how="outer")
    cells["family"] += cells.pop("way").fillna("")
    # Newcombe's interval. It takes the two as independent, which is cautious on the same questions.
    gain = (cells.accuracy - cells.control_accuracy).where(cells.shots > 0)
    down = np.hypot(cells.accuracy - cells.low, cells.control_high - cells.control_accuracy)
    up = np.hypot(cells.high - cells.accuracy, cells.control_accuracy - cells.control_low)
    named = len({*cells.family}) > 1
    labels = [_label(family, params, tokens, named) for family, params, tokens in cells[MODEL].to_numpy()]
    return cells.assign(model=labels, gain_accuracy=gain, gain_low=gain - down, gain_high=gain + up)


def _told_apart(rows: pd.DataFrame) -> pd.DataFrame:
    """So that only seeds share a cell. A control must match in `family`, and may be of another `way`."""

    def several(column: str, within: list[str]) -> pd.Series:
        return rows.groupby(within, dropna=False)[column].transform("nunique") > 1

    # The table has no context for these rows, but each question takes one row of tokens.
    rows = rows.assign(family=rows.parent_family, context=rows.context.fillna(rows.tokens / rows.questions))
    for name, words in (PACKING | SETTINGS).items():
        if name in PACKING or several(name, CELL).any():
            rows["family"] += ["" if pd.isna(value) else words.format(value) for value in rows[name]]
    variant = rows.variant.str.replace(r" objective\.(shots|shuffled)=\S+", "", regex=True)
    rows["way"] = " [" + variant + np.where(rows.fewer_shots > 0, ", fewer shots]", "]")
    mixed = rows.shuffled[several("way", [*CELL, "shuffled"])]
    # Where the controls need their names, the others need theirs to meet them.
    return rows.assign(way=rows.way.where(rows.shuffled.isin(mixed) | any(mixed), ""))


def _label(family: str, params: float, tokens: float, named: bool) -> str:
    if pd.isna(tokens):
        return family or format_count(params)
    return f"{family} " * named + f"{format_count(params)} on {format_count(tokens)}"
