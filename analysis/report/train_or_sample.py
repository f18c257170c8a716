"""The report's advice on N, D and k, for a reader who has named no budget."""

import shlex
from functools import partial

import pandas as pd

from analysis.counts import format_count, format_flops
from analysis.errors import AnalysisError
from analysis.plots.sampling import plot_joint
from analysis.report.sections import Section
from analysis.sampling.advice import Advice, advise, typical_budget
from analysis.sampling.families import Family
from analysis.sampling.joint import fit_joint
from analysis.sampling.joint_law import JointFit
from analysis.sampling.measured import describe_decoding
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
        options = f"--flops {format_flops(budget)} --queries {format_count(queries[-1])}"
        section.blocks += [
            _table(plans),
            *_notes(plans, law),
            f"For a budget of your own: {' '.join([command, options, *where])}",
        ]
    section.draw(LAW_CAPTION, partial(plot_joint, law))
    section.blocks += law.description() if section.lead else law.summary()
    return section


def _sentence(law: JointFit, budget: float, plans: dict[float, Advice]) -> str:
    def plan(queries: float) -> str:
        if law.can_advise:
            best = plans[queries].plans.iloc[0]
            model = f"{format_count(best.params)} parameters on {format_count(best.tokens)} tokens"
            choice = f"{model} with {describe_decoding(best.method, best.k)}"
        else:
            choice = _measured(plans[queries])
        return f"for {format_count(queries)} queries, {choice}"

    source = f"The law for {LABELS[law.method]} advises" if law.can_advise else "The best measured plan is"
    return (
        f"Take {format_flops(budget)} FLOPs, about what the costliest model took to train, for training and "
        f"serving together. {source}: {'; '.join(map(plan, sorted({min(plans), max(plans)})))}."
    )


def _measured(advice: Advice) -> str:
    seen = advice.measured
    return "none" if seen is None else f"{seen.model} with {describe_decoding(seen.method, seen.k)}"


def _table(plans: dict[float, Advice]) -> pd.DataFrame:
    def by_law(advice: Advice) -> dict[str, str]:
        best, single = advice.plans.iloc[0], advice.plans.iloc[-1]
        return {
            **best[["params", "tokens", "k"]].map(format_count),
            "k in refits": format_range(*advice.intervals["k"], format_count),
            "accuracy": format_accuracy(best),
            "best with one reply": format_accuracy(single) if single.k == 1 else "",
        }

    def row(queries: float, advice: Advice) -> dict[str, str]:
        return {
            "queries": format_count(queries),
            **(by_law(advice) if len(advice.plans) else {}),
            "best measured": _measured(advice),
            "its accuracy": "" if advice.measured is None else format_accuracy(advice.measured),
        }

    return pd.DataFrame([row(*each) for each in plans.items()])


def _notes(plans: dict[float, Advice], law: JointFit) -> list[str]:
    """What holds for every plan, then a paragraph on each plan that has notes of its own."""
    first = next(iter(plans.values()))
    shared = [note for note in first.notes if all(note in advice.notes for advice in plans.values())]
    own = {
        queries: [note for note in advice.notes if note not in shared] for queries, advice in plans.items()
    }
    common = " ".join(note for note in shared if note not in law.warnings)
    return [
        *filter(None, [common]),
        *(
            f"For {format_count(queries)} queries: {' '.join(notes)}"
            for queries, notes in own.items()
            if notes
        ),
    ]
