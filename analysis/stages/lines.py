"""The commonest figure of a finding: a line for each group of its cells."""

from itertools import cycle

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from analysis.plots.style import add_legend


def draw_lines(ax: Axes, cells: pd.DataFrame, x: str, y: str, by: str) -> Axes:
    """A line is dashed if its cells are all marked as a `control`."""
    groups = cells.sort_values(x).groupby(by)
    for (label, own), colour in zip(groups, cycle(colormaps["tab10"](range(10))), strict=False):
        line = "s--" if "control" in own and all(own["control"]) else "o-"
        ax.plot(own[x], own[y], line, color=colour, markersize=3.5, linewidth=1.3, label=label)
    add_legend(ax, above=True)
    return ax
