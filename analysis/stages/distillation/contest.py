"""Distilling against training from scratch. It reads between measured runs, and never beyond them."""

from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple, get_args

import numpy as np
from matplotlib.axes import Axes

from analysis.counts import format_count
from analysis.plots.style import ACCENT, INK, add_legend, prepare
from analysis.stages.distillation.paths import LEVEL, Path, Reached
from analysis.stages.finding import TeacherCost
from analysis.stages.noise import Noise

COUNTINGS: tuple[TeacherCost, ...] = get_args(TeacherCost.__value__)
LINES = {"none": ":", "use": "-", "all": "--"}
MEANINGS = {
    "within noise": "the gap is no larger than seeds may make it",
    "not measured": "the budget lies outside some of the runs, and the others do not settle it",
    "cost unknown": "the FLOPs that trained the teacher or the parent are not known",
    "no budget left": "no teacher or parent was trained within the budget, so train from scratch",
}


class Answer(NamedTuple):
    verdict: str  # "distil", "scratch", or one of MEANINGS
    distilled: Reached | None
    scratch: Reached | None
    gap: float = np.nan  # in log loss; below zero, distilling leads
    margin: float = np.nan


@dataclass(frozen=True)
class Contest:
    """Between the two ways, at one size of student or at any."""

    params: float | None
    students: list[Path]
    scratch: list[Path]
    noise: Noise

    @property
    def size(self) -> str:
        return format_count(self.params) if self.params else "any"

    def answer(self, budget: float, counted: TeacherCost) -> Answer:
        distilled, scratch = _best(self.students, budget, counted), _best(self.scratch, budget, counted)
        before = np.array([path.costs(counted)[0] for path in self.students])
        if not distilled and (np.isnan(before).any() or before.min() >= budget):
            return Answer("cost unknown" if np.isnan(before).any() else "no budget left", None, scratch)
        if not (distilled and scratch):
            return Answer("not measured", distilled, scratch)
        margin = self.noise.between(distilled.path.seeds, scratch.path.seeds).margin(LEVEL)

        def lowest(best: Reached, paths: list[Path]) -> float:
            """Had its runs been longer. A way whose best leaves some budget unspent can only win."""
            return min(best.loss, *(path.hope(budget, counted) for path in paths)) if best.spends_all else 0

        verdict = _verdict(distilled.loss, scratch.loss, margin)
        if_longer = (
            _verdict(lowest(distilled, self.students), scratch.loss, margin),
            _verdict(distilled.loss, lowest(scratch, self.scratch), margin),
        )
        if if_longer != (verdict, verdict):
            return Answer("not measured", distilled, scratch)
        return Answer(verdict, distilled, scratch, float(np.log(distilled.loss / scratch.loss)), margin)

    def usual_budgets(self, counted: TeacherCost) -> list[float]:
        """The least, a middling and the greatest round budget that the runs settle, if they settle any."""
        spent = own if len(own := _spent(self.students, counted)) else _spent(self.scratch, counted)
        rounded = sorted({float(f"{budget:.2g}") for budget in np.geomspace(spent.min(), spent.max(), 60)})
        settled = [budget for budget in rounded if not np.isnan(self.answer(budget, counted).gap)]
        middle = median_low(settled or rounded)
        return sorted({*settled[:1], middle, *settled[-1:]})

    def draw(self, ax: Axes) -> Axes:
        prepare(ax, "flops", "loss")
        ways: list[tuple[list[Path], TeacherCost, str, str]] = [(self.scratch, "use", INK, "from scratch")]
        ways.extend((self.students, how, ACCENT, f"distilled, teacher cost {how}") for how in COUNTINGS)
        for paths, how, colour, label in ways:
            if len(spent := _spent(paths, how)):
                budgets = np.union1d(spent, np.geomspace(spent.min(), spent.max(), 60))
                best = [one for budget in budgets if (one := _best(paths, budget, how))]
                losses, unspent = [one.loss for one in best], [not one.spends_all for one in best]
                ax.plot(
                    budgets, losses, color=colour, linewidth=0.6, alpha=0.5
                )  # level where a path has ended
                ax.plot(budgets, np.where(unspent, np.nan, losses), LINES[how], color=colour, label=label)
        add_legend(ax, above=True)
        return ax


def _verdict(distilled: float, scratch: float, margin: float) -> str:
    if max(distilled, scratch) <= min(distilled, scratch) * np.exp(margin):  # never, if the margin is unknown
        return "within noise"
    return "distil" if distilled < scratch else "scratch"


def _best(paths: list[Path], budget: float, counted: TeacherCost) -> Reached | None:
    reached = filter(None, (path.at_budget(budget, counted) for path in paths))
    return min(reached, key=lambda one: one.loss, default=None)


def _spent(paths: list[Path], counted: TeacherCost) -> np.ndarray:
    """By each run whose cost is known."""
    spent = np.concatenate([np.add(*path.costs(counted)) for path in paths])
    return spent[np.isfinite(spent)]
