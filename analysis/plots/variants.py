"""All variants on one yardstick."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Unpack

from matplotlib import colormaps
from matplotlib.axes import Axes

from analysis.frontier.hull import best_runs
from analysis.plots.style import MUTED, add_legend, prepare
from analysis.tables import Table
from analysis.tables.reader import Reading
from analysis.tables.yardsticks import BASELINES, Yardstick, read_yardsticks

MARKERS = "osD^v<>"  # seven, against ten colours, so that pairs repeat only after seventy variants


def plot_variants(
    table: Table | Yardstick,
    ax: Axes | None = None,
    *,
    yardstick: str | None = None,
    reference: Mapping[str, float] | None = None,
    by: str | Sequence[str] | None = None,
    **reading: Unpack[Reading],
) -> Axes:
    """Each variant against FLOPs, by default on the most direct of the honest yardsticks.

    `yardstick` is "loss", "bits_per_byte" or a probe's name. `reference` adds level lines: `{"5-gram": 2.9}`.
    """
    found = table if isinstance(table, Yardstick) else read_yardsticks(table, by, yardstick, **reading)[0]
    ax = prepare(ax, "flops", found.title)
    for name, runs in found.groups.items():
        number = found.all_variants.index(name)  # so that a variant looks the same on every yardstick
        look = {"color": colormaps["tab10"](number % 10), "marker": MARKERS[number % len(MARKERS)]}
        best, line = best_runs(runs), "--" if name in found.bounds else "-"
        ax.plot(runs["flops"], runs["loss"], linestyle="", markersize=2.5, alpha=0.3, **look)
        ax.plot(
            best.flops,
            best.loss,
            linestyle=line,
            linewidth=1.3,
            markersize=3.5,
            label=found.label(name),
            **look,
        )
        # More FLOPs than its best run's have bought nothing.
        ax.hlines(best.loss.min(), best.flops.max(), runs["flops"].max(), look["color"], line, linewidth=0.8)
    # The majority label is so far above the rest that it would squeeze them into one line.
    levels = {name: level for name, level in found.references.items() if name != BASELINES["majority"]}
    for (name, level), line in zip(
        (levels | dict(reference or {})).items(), cycle([":", "-."]), strict=False
    ):
        ax.axhline(level, color=MUTED, linestyle=line, linewidth=1.3, label=name)
    add_legend(ax, above=True)
    return ax
