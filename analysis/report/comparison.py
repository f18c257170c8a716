"""What the report says about the variants together: a section for each yardstick."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from analysis.advice.comparison import compare
from analysis.plots import plot_variants
from analysis.report.sections import Section
from analysis.tables import Table
from analysis.tables.positions import read_references
from analysis.tables.reader import Reading
from analysis.tables.yardsticks import Yardstick


def describe_comparison(
    table: Table, by: str | Sequence[str] | None, **reading: Unpack[Reading]
) -> list[Section]:
    failure, sections = Section("Compute multipliers"), []
    with failure.explaining_failure():
        for contest in compare(table, by=by, **reading).contests:
            title = contest.yardstick.title
            sections.append(Section(f"Variants by {title[0].lower()}{title[1:]}", blocks=contest.summary()))
            sections[-1].draw(
                "Every run, and a line through each variant's best",
                partial(plot_variants, contest.yardstick, reference=_ngram(table, contest.yardstick)),
            )
    return sections or [failure]


def _ngram(table: Table, yardstick: Yardstick) -> dict[str, float]:
    """The best n-gram model on these variants' text, if this yardstick is a likelihood of that text."""
    references, runs = read_references(table), next(iter(yardstick.groups.values())).frame.iloc[0]
    if references.empty or yardstick.name not in ("loss", "bits_per_byte"):
        return {}
    own = references[references.corpus == runs.corpus]
    if yardstick.name == "loss":
        own = own[(own.tokenizer == runs.tokenizer) & (runs.objective == "causal")]
    best = own.dropna(subset=yardstick.name).nsmallest(1, yardstick.name)
    return dict(zip(best.model, best[yardstick.name], strict=True))
