"""The report's advice on N, D and k, for a reader who has named no budget."""

import shlex
from functools import partial

import pandas as pd

from analysis.counts import format_count
from analysis.errors import AnalysisError
from analysis.plots.sampling import plot_joint
from analysis.report.sections import Section
from analysis.sampling.advice import Advice, advise, best_measured, typical_budget
from analysis.sampling.families import Family
from analysis.sampling.joint import fit_joint
from analysis.sampling.joint_law import JointFit
from analysis.sampling.methods import LABELS
from analysis.sampling.model_curves import format_accuracy
from analysis.sampling.result import Curves
from analysis.summary import format_range

TITLE = "Train more or sample more"
LAW_CAPTION = "Measured points, and the law's curves"


def default_advice(found: Curves, family: Family, command: str) -> Section:
    """`command` is the one that reads this table."""
    section = Section(f"{TITLE}: {family.name}" if family.name else TITLE)
    try:
        law = fit_joint(found.only(family.models))
    except AnalysisError as error:
        section.blocks.append(f"There is no advice. {error}")
        return section
    with section.explaining_failure():
        budget, queries = typical_budget(law)
        plans = {count: advise(law, budget, count) for count in queries}
        section.lead += [_sentence(law, budget, plans), *law.warnings]
        where = [f"--where {shlex.quote(f'{header}={value}')}" for header, value in family.where.items()]
        options = f"--flops {format_count(budget)} --queries {format_count(queries[-1])}"
        section.blocks += [
            _table(plans, budget),
            *_notes(plans, law),
            f"For a budget of your own: {' '.join([command, options, *where])}",
        ]
    section.draw(LAW_CAPTION, partial(plot_joint, law))
    section.blocks += [
        block for block in law.summary() if not (isinstance(block, str) and block in section.lead)
    ]
    return section


def _sentence(law: JointFit, budget: float, plans: dict[float, Advice]) -> str:
    def plan(queries: float) -> str:
        best = plans[queries].plans.iloc[0]
        return (
            f"for {format_count(queries)} queries, {format_count(best.params)} parameters on "
            f"{format_count(best.tokens)} tokens with k = {best.k:,.0f}"
        )

    ends = "; ".join(map(plan, sorted({min(plans), max(plans)})))
    return (
        f"Take {format_count(budget)} FLOPs, about what the costliest model took to train, for training and "
        f"serving together. The law for {LABELS[law.method]} then advises: {ends}."
    )


def _table(plans: dict[float, Advice], budget: float) -> pd.DataFrame:
    def row(queries: float, advice: Advice) -> dict[str, str]:
        best, single = advice.plans.iloc[0], advice.plans.iloc[-1]
        seen = best_measured(advice.law, budget, queries)
        return {
            "queries": format_count(queries),
            **best[["params", "tokens", "k"]].map(format_count),
            "k in refits": format_range(*advice.intervals["k"], format_count),
            "accuracy": format_accuracy(best),
            "best with one sample": format_accuracy(single) if single.k == 1 else "",
            "best measured": "" if seen is None else f"{seen.accuracy:.3f}: {seen.model}, k = {seen.k:,}",
        }

    return pd.DataFrame([row(*each) for each in plans.items()])


def _notes(plans: dict[float, Advice], law: JointFit) -> list[str]:
    """What holds for every plan, then a paragraph on each plan that has notes of its own."""
    first = next(iter(plans.values()))
    shared = [note for note in first.notes if all(note in advice.notes for advice in plans.values())]
    own = {
        queries: [note for note in advice.notes if note not in shared] for queries, advice in plans.items()
    }
    return [
        " ".join(note for note in shared if note not in law.warnings),
        *(
            f"For {format_count(queries)} queries: {' '.join(notes)}"
            for queries, notes in own.items()
            if notes
        ),
    ]
