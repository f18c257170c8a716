"""Where the header stands in rows of cells, and what separates the cells of a line."""

import csv
import io
from collections.abc import Callable
from itertools import chain, repeat

import pandas as pd

from analysis.errors import AnalysisError
from analysis.tables.headers import UNITS, quantity_of, words_of

type Grid = list[tuple[str, list[str]]]  # each row's name and its cells
type Recognise = Callable[[str], str | None]  # what a header stands for, if anything

HEADER_WITHIN_ROWS = 50


def find_header_row(text: str, recognise: Recognise) -> tuple[str, int, list[str]]:
    """The delimiter, the number of rows above the header, and the header's cells."""
    top = "\n".join(text.splitlines()[:HEADER_WITHIN_ROWS])
    grids = {mark: split_cells(top, mark) or [("", [])] for mark in ",\t;| "}
    delimiter = max(
        grids, key=lambda mark: best_header(grids[mark], recognise)[0] * (0.5 if mark == " " else 1)
    )
    above = best_header(grids[delimiter], recognise)[1]
    return delimiter, above, grids[delimiter][above][1]


def split_cells(text: str, delimiter: str) -> Grid:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [(f"line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]


def best_header(grid: Grid, recognise: Recognise = quantity_of) -> tuple[float, int]:
    """How much the likeliest row looks like a header, and where it is. Titles may stand above it."""
    rows = [cells for _, cells in grid[:HEADER_WITHIN_ROWS]]
    fullest = max((sum(map(bool, cells)) for cells in rows), default=0)

    def score(cells: list[str]) -> float:
        words = [cell for cell in cells if cell and not cell[0].isdigit()]
        known = len({recognise(cell) for cell in words} - {None})
        return (known + len(words) / (fullest + 1)) * (len(cells) > 1)

    scores = [score(cells) for cells in rows] or [0.0]
    return max(scores), scores.index(max(scores))


def below_header(grid: Grid) -> pd.DataFrame:
    if not any(any(cells) for _, cells in grid):
        raise AnalysisError("it is empty.")
    start = best_header(grid)[1]
    header = grid[start][1]
    below = grid[start + 1][1] if start + 1 < len(grid) else []
    if UNITS.keys() & map(words_of, below) and not any(cell[:1].isdigit() for cell in below):
        units = zip(header, chain(below, repeat("")), strict=False)
        header, start = [f"{name} ({unit})" if unit else name for name, unit in units], start + 1
    rows = {}
    for name, cells in grid[start + 1 :]:
        if any(cells[len(header) :]):
            raise AnalysisError(
                f"{name} has {len(cells)} cells under {len(header)} headers. "
                "Put quotes around values that contain the separator."
            )
        if any(cells):
            rows[name] = (cells + [""] * len(header))[: len(header)]
    return pd.DataFrame(list(rows.values()), list(rows), header, dtype=object)
