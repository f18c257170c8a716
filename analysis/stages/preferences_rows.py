"""Tells which rows on preferences differ in their seeds alone, and who labelled what they learnt from."""

from functools import cache

import pandas as pd

from analysis.counts import format_count

ROLES = ("parent", "reward", "judge", "writer")
OPTIONAL = [
    *ROLES,
    *("corpus", "objective", "labels", "pairs", "pairs_held_out", "pairs_cut", "pairs_dropped"),
    *("pair_accuracy", "best_of", "kl", "proxy_reward", "true_reward", "true_reward_error"),
    *("true_reward_by", "start_reward", "start_reward_error", "reward_params"),
]
LABELS = {"file": "from the file", "checker": "labelled by the checker", "model": "labelled by a model"}


def with_families(rows: pd.DataFrame) -> pd.DataFrame:
    """Each role's column then names a model for people, by a name that only its other seeds share."""
    rows = rows.reindex(columns=list(dict.fromkeys([*rows.columns, *OPTIONAL])))
    runs = {row["run"]: row for row in rows.iloc[::-1].to_dict("records")}

    @cache
    def family(run: str, detail: int) -> str:
        if run not in runs:  # a model from outside the study
            return run
        row = runs[run]
        size = format_count(row["params"])
        cast = [f"{role} {family(row[role], detail)}" for role in ROLES if pd.notna(row[role])]
        ever_longer = [
            f"{row['variant']} {size}",
            f"/{format_count(row['tokens'])}",
            f" ({row['params']:.0f}/{row['tokens']:.0f}{''.join(f', {one}' for one in cast)})",
        ]
        return "".join(ever_longer[: detail + 1])

    def names(column: pd.Series) -> pd.Series:
        """The shortest that tell these models apart."""
        used = column.dropna().unique()
        distinct = [len({family(run, detail) for run in used}) for detail in range(3)]
        detail = distinct.index(distinct[-1])
        return column.map(lambda run: family(run, detail) if pd.notna(run) else "")

    learnt_from = rows["reward"].map({run: row["labels"] for run, row in runs.items()})
    named = {role: names(rows[role]) for role in ROLES}
    named |= {key: rows[key].map(str) for key in ("corpus", "objective")}  # so that none is missing
    return rows.assign(**named, reward_labels=learnt_from)
