"""Which rows may stand side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from analysis.summary import listing

UNREADABLE = {"corpus", "tokenizer", "scoring"}  # hashes, or lists of settings


def comparable(rows: pd.DataFrame, keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """The rows that agree in `keys`, by what their title needs after it: nothing, if all agree."""
    groups = [own for _, own in rows.groupby([*keys], dropna=False, sort=False)]
    if len(groups) < 2:
        return {"": rows} if groups else {}
    counts = [rows.groupby([*keys[: at + 1]], dropna=False).ngroups for at in range(len(keys))]
    telling = [key for key, more in zip(keys, np.diff([1, *counts]), strict=True) if more]
    names = [", ".join(_told(key, own.iloc[0][key]) for key in telling) for own in groups]
    stages = [listing(filter(None, own["stage"].unique())) for own in groups]
    if UNREADABLE & {*telling} and len({*stages}) == len(groups):
        names = stages
    return {f" ({name})": own for name, own in zip(names, groups, strict=True)}


def commonest_budget(cells: pd.DataFrame) -> float:
    """The longest of those that most cells share, or 0 if none has trained."""
    return max(cells.loc[cells["tokens"] > 0, "tokens"].mode(), default=0)


def _told(key: str, value: Any) -> str:
    words = key.replace("_", " ")
    if pd.isna(value) or value == "":
        return f"unknown {words}"
    return value if isinstance(value, str) else f"{value:,.0f} {words}"
