"""What the report says about the variants together: a section for each yardstick."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from analysis.advice.comparison import compare
from analysis.plots import plot_variants
from analysis.report.sections import Section
from analysis.tables import Table
from analysis.tables.reader import Reading


def describe_comparison(
    table: Table, by: str | Sequence[str] | None, **reading: Unpack[Reading]
) -> list[Section]:
    failure, sections = Section("Compute multipliers"), []
    with failure.explaining_failure():
        for contest in compare(table, by=by, **reading).contests:
            title = contest.yardstick.title
            sections.append(Section(f"Variants by {title[0].lower()}{title[1:]}", blocks=contest.summary()))
            sections[-1].draw(
                "Every run, and a line through each variant's best", partial(plot_variants, contest.yardstick)
            )
    return sections or [failure]
