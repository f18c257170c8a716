"""The rows of later stages, each with the row of its parent at hand. docs/stages.md lists the columns."""

from pathlib import Path

import pandas as pd

from analysis.errors import AnalysisError
from analysis.tables.files import Table

STAGE_COLUMNS = {"run", "stage", "kind", "inherits", "status", "role"}
TEXT = ["run", "trunk", "variant", "stage", "kind", "parent", "teacher", "reward", "judge", "writer"]


def read_stages(table: Table) -> pd.DataFrame:
    """Every finished row, the grid's too. Those have no `stage`."""
    if isinstance(table, pd.DataFrame):
        rows = table
    else:
        path = Path(table, "runs.csv") if Path(table).is_dir() else Path(table)
        text = dict.fromkeys(TEXT, str)
        rows = pd.read_csv(path, dtype=text, keep_default_na=False, na_values=[""], encoding="utf-8-sig")
    if not set(rows.columns) >= STAGE_COLUMNS:
        raise AnalysisError(
            "The table has no later stages: it lacks the columns that `scaling sweep` gives them."
        )
    return rows.query("status == 'done' and role != 'rate'").reset_index(drop=True)
