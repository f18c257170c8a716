"""Packed models: their loss against their bytes, and what rounding cost them."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes

from analysis.plots.style import ACCENT, MUTED, add_legend, prepare, shade_by

MARKERS = "osD^v<>p"


def plot_memory(models: pd.DataFrame, frontier: pd.DataFrame, ax: Axes | None = None) -> Axes:
    ax = prepare(ax, "Bytes of the packed file", "loss")
    shade = shade_by(ax, "params", models.params.to_numpy())
    for (bits, own), marker in zip(models.groupby("bits"), cycle(MARKERS), strict=False):
        ax.scatter(own.bytes, own.loss, c=shade(own.params.to_numpy()), marker=marker, s=24, zorder=3)
        ax.plot([], [], marker, color=MUTED, markersize=5, label=f"{bits:g} bits")
    ax.step(frontier.bytes, frontier.loss, where="post", color=ACCENT, linewidth=1.2, label="Best that fits")
    add_legend(ax)
    return ax


def plot_degradation(models: pd.DataFrame, ax: Axes | None = None) -> Axes:
    ax = prepare(ax, "Training tokens of the parent", "Rise in loss")
    shade = shade_by(ax, "params", models.params.to_numpy())
    for (bits, rows), marker in zip(models.groupby("bits"), cycle(MARKERS), strict=False):
        for _, own in rows.sort_values("parent_tokens").groupby(["family", "scheme", "params"]):
            colour = shade(own.params.to_numpy())[0]
            ax.plot(
                own.parent_tokens, own.degradation, marker=marker, markersize=5, color=colour, linewidth=1
            )
        ax.plot([], [], marker, color=MUTED, markersize=5, label=f"{bits:g} bits")
    add_legend(ax)
    return ax
