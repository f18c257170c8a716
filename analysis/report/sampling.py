"""What the report says about sampling, on a page of its own or within a study's."""

import os
from functools import partial
from pathlib import Path

from analysis.errors import AnalysisError
from analysis.plots.sampling import (
    AXES,
    MOST_NAMED,
    plot_advice,
    plot_budgets,
    plot_joint,
    plot_methods,
    plot_models,
    plot_training,
)
from analysis.report.render import render, web_page
from analysis.report.sections import Section
from analysis.report.train_or_sample import LAW_CAPTION, TITLE, default_advice
from analysis.sampling.advice import Advice
from analysis.sampling.families import Family
from analysis.sampling.joint_law import JointFit
from analysis.sampling.methods import LABELS
from analysis.sampling.procedure import curves
from analysis.sampling.result import Curves
from analysis.tables.files import Table
from analysis.tables.folder import is_study

AGAINST = {"k": "samples", "tokens": "generated tokens", "flops": "FLOPs"}
MOST_FAMILIES = 4  # that get figures and a law of their own
STUDY_COMMAND = "scaling curves samples.csv"


def write_curves_report(
    found: Curves,
    out: str | os.PathLike[str],
    *,
    law: JointFit | None = None,
    advice: Advice | None = None,
    title: str = "Sampling curves",
    command: str = STUDY_COMMAND,
) -> Path:
    """Write one page that needs no network. Without a `law`, each variant gets one, with advice."""
    out, law, asked = web_page(out), law or (advice and advice.law), []
    if advice:
        asked.append(Section(TITLE, [advice.headline()], blocks=advice.summary()[1:]))
        if len(advice.plans):
            asked[-1].draw("What the budget buys at each k", partial(plot_advice, advice))
    if law:
        asked.append(Section("Joint law", blocks=law.description() if advice else law.summary()))
        asked[-1].draw(LAW_CAPTION, partial(plot_joint, law))
    sections = [*_verdict(found), *asked, *_describe(found, None if law else command)]
    return render(out, title=title, sampling=sections)


def study_sampling(table: Table) -> list[Section]:
    """The sections on a study folder's samples.csv, if it has one."""
    if not (is_study(table) and (Path(str(table)) / "samples.csv").is_file()):
        return []
    try:
        found = curves(table)
        return [*_verdict(found), *_describe(found, STUDY_COMMAND)]
    except AnalysisError as error:
        return [Section("Test-time compute", blocks=[str(error)])]


def _verdict(found: Curves) -> list[Section]:
    return [Section("A larger model or more samples", found.headlines())] if found.verdicts else []


def _describe(found: Curves, command: str | None) -> list[Section]:
    """Findings, figures, advice if there is a `command` to repeat it with, and last each model's numbers."""
    ladders = [family for family in found.families if _is_ladder(family)]
    sections = [Section("Test-time compute", found.findings(), blocks=found.comparisons()), Section("Curves")]
    _draw_models(found, ladders, sections[-1])
    _draw_budgets(found, sections[-1])
    _draw_methods(found, sections[-1])
    if command:
        sections += [default_advice(found, family, command) for family in ladders[:MOST_FAMILIES]]
    sections.append(Section("Small against large", blocks=found.overtaking()))
    sections.append(Section("Each model", blocks=[*found.tables(), *found.notes]))
    return [section for section in sections if section.lead or section.figures or section.blocks]


def _is_ladder(family: Family) -> bool:
    sizes = {model.samples.training.params for model in family.models.values()}
    return len(sizes) > 1 and all(size > 0 for size in sizes)


def _axes(found: Curves) -> list[str]:
    return [x for x in AXES if (found.points[x] > 0).any()]


def _draw_models(found: Curves, ladders: list[Family], section: Section) -> None:
    """Models against each other: all in one figure if a legend can name them, or else family by family."""
    trained = found.only(name for family in ladders[:MOST_FAMILIES] for name in family.models)
    if len(trained.models) > MOST_NAMED and all(
        model.samples.training.tokens > 0 for model in trained.models.values()
    ):
        section.draw("One sample against size and training", partial(plot_training, trained))

    groups = [Family({}, found.models)]
    if len(found.models) > MOST_NAMED and len(ladders) > 1:
        groups = [
            family for family in ladders if any(model.beats_guessing for model in family.models.values())
        ]
    for family in groups[:MOST_FAMILIES]:
        if not any(len(model.points) for model in family.models.values()):
            continue
        some = found.only(family.models)
        method, axes = some.main_method, _axes(some)
        if some.points.model[some.points.method == method].nunique() > 1:
            for x in axes if len(ladders) < 2 else axes[-1:]:
                caption = family.titled(f"{LABELS[method]} against {AGAINST[x]}")
                section.draw(caption, partial(plot_models, some, method=method, x=x))


def _draw_budgets(found: Curves, section: Section) -> None:
    by_variant: dict[str, list[str]] = {}
    for name, model in found.models.items():
        if max(model.draws.budgets, default=0) > 0:
            by_variant.setdefault(model.samples.settings.get("variant", ""), []).append(name)
    for variant, names in list(by_variant.items())[:MOST_FAMILIES]:
        caption = "Accuracy against the thinking budget" + (f", for {variant}" if variant else "")
        section.draw(caption, partial(plot_budgets, found.only(names)))


def _draw_methods(found: Curves, section: Section) -> None:
    """Methods against each other, on one model. They differ most where half of the samples are right."""
    models = {name: model for name, model in found.models.items() if len(model.points)}
    name = min(
        models,
        key=lambda name: (-min(len(models[name].last), 2), abs(models[name].one_sample.accuracy - 0.5)),
    )
    one, which = found.only([name]), f", for {name}" if len(models) > 1 else ""
    if len(models) == 1 or len(one.methods) > 1:
        for x in _axes(one):
            section.draw(f"Accuracy against {AGAINST[x]}{which}", partial(plot_methods, one, x=x))
