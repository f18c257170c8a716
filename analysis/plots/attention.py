"""Attention maps."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from analysis.arrays import Array

MOST_LABELS = 64  # beyond this many tokens, an axis is numbered
INCHES_PER_TOKEN = 0.14


def attention_figure(
    heads: Mapping[int, Array], queries: Sequence[str], keys: Sequence[str], title: str
) -> Figure:
    """A panel for each head. A row is a token that looks, and its shares add up to 1."""
    columns = math.ceil(math.sqrt(len(heads)))
    rows = math.ceil(len(heads) / columns)
    wide, high = (max(2.2, INCHES_PER_TOKEN * min(len(side), MOST_LABELS)) + 0.9 for side in (keys, queries))
    figure = Figure(figsize=(columns * wide + 1, rows * high + 0.6), layout="constrained")
    colours = PowerNorm(0.5, 0, 1)  # one token often takes most of a row, and would hide the others
    for panel, (head, shares) in enumerate(heads.items(), 1):
        ax = figure.add_subplot(rows, columns, panel)
        ax.imshow(shares, cmap="Blues", norm=colours, aspect="auto", interpolation="nearest")
        ax.set_title(f"Head {head}", fontsize="medium")
        for axis, tokens, angle in ((ax.xaxis, keys, 90), (ax.yaxis, queries, 0)):
            if len(tokens) <= MOST_LABELS:
                labels = [repr(token)[1:-1].replace(" ", "·") for token in tokens]
                axis.set_ticks(range(len(tokens)), labels, fontsize=7, rotation=angle, parse_math=False)
    figure.colorbar(figure.axes[0].images[0], ax=figure.axes, label="Share of attention", aspect=25 * rows)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("Token looked at", fontsize="medium")
    figure.supylabel("Token that looks", fontsize="medium")
    return figure
