"""What the report says about a study's later stages: a section for each finding."""

from collections.abc import Sequence

from analysis.report.sections import Section
from analysis.stages.finding import TeacherCost
from analysis.stages.findings import later_stages
from analysis.tables import Table


def describe_stages(table: Table, flops: Sequence[float], teacher_cost: TeacherCost) -> list[Section]:
    sections = []
    for title, finding in later_stages(table, flops=flops, teacher_cost=teacher_cost).findings.items():
        sections.append(Section(title, blocks=finding.summary()))
        for caption, plot in finding.figures().items():
            sections[-1].draw(caption, plot)
    return sections
