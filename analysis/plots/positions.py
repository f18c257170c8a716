"""What each variant makes of a long context."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from analysis.counts import format_flops
from analysis.errors import AnalysisError
from analysis.plots.style import MUTED, add_legend, prepare
from analysis.plots.variants import MARKERS
from analysis.tables import Table
from analysis.tables.positions import read_positions


def plot_positions(study: Table, ax: Axes | None = None) -> Axes:
    """Held-out loss by position, from a study's folder or from one of the tables of `read_positions`."""
    tables = [study] if isinstance(study, pd.DataFrame) else read_positions(study)
    if len(tables) != 1:
        raise AnalysisError(
            f"{study} has losses by position on {len(tables)} texts, and a figure shows one. "
            "`read_positions` gives a table for each."
        )
    ax = prepare(ax, "Tokens of context", "Held-out loss")
    for variant, rows in tables[0].groupby("variant", sort=False):
        places, run = np.sqrt(rows["first"] * rows["last"]), rows.iloc[0]
        if run.role == "reference":
            ax.plot(places, rows.loss, ":", color=MUTED, linewidth=1.3, label=variant)
        else:
            number, label = int(run.number), f"{variant} ({format_flops(run.flops)} FLOPs)"
            marker = MARKERS[number % len(MARKERS)]
            ax.plot(places, rows.loss, f"C{number % 10}{marker}-", markersize=3, linewidth=1.3, label=label)
    add_legend(ax, above=len(ax.lines) > 3)
    return ax
