"""Distilling against training from scratch. It reads between measured runs, and never beyond them."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
from matplotlib.axes import Axes

from analysis.counts import format_count
from analysis.plots.style import ACCENT, INK, add_legend, prepare
from analysis.stages.distillation_paths import Noise, Path, Reached
from analysis.stages.finding import TeacherCost

COUNTINGS: tuple[TeacherCost, ...] = get_args(TeacherCost.__value__)
LINES = {"none": ":", "use": "-", "all": "--"}
MEANINGS = {
    "within noise": "the gap is no larger than seeds may make it",
    "not measured": "the budget lies outside the runs of one way, and those runs do not settle it",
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
        gap, margin = (
            float(np.log(distilled.loss / scratch.loss)),
            self.noise.margin(distilled.path, scratch.path),
        )
        winner, loser = ("distil", scratch) if gap < 0 else ("scratch", distilled)
        close = abs(gap) <= margin
        # A way that left some of the budget unspent can win, but it has not lost or drawn.
        if not loser.spends_all or (close and not (distilled.spends_all and scratch.spends_all)):
            return Answer("not measured", distilled, scratch)
        return Answer("within noise" if close else winner, distilled, scratch, gap, margin)

    def usual_budgets(self, counted: TeacherCost) -> list[float]:
        """Round ones near both ends and the middle of what the two ways share, or of the gap between them."""
        spans = [own for paths in (self.students, self.scratch) if len(own := _spent(paths, counted))]
        low, high = sorted([max(map(min, spans)), min(map(max, spans))])
        if high < 1.2 * low:
            return [float(np.sqrt(low * high))]
        return sorted({float(f"{budget:.2g}") for budget in np.geomspace(1.05 * low, high / 1.05, 3)})

    def draw(self, ax: Axes) -> Axes:
        prepare(ax, "flops", "loss")
        ways = [(self.scratch, "use", INK, "from scratch")]
        ways += [(self.students, how, ACCENT, f"distilled, teacher cost {how}") for how in COUNTINGS]
        for paths, how, colour, label in ways:
            if len(spent := _spent(paths, how)):
                budgets = np.union1d(spent, np.geomspace(spent.min(), spent.max(), 60))
                best = [_best(paths, budget, how) for budget in budgets]
                losses = [one.loss if one and one.spends_all else np.nan for one in best]
                ends = {"marker": "o", "markersize": 3, "markevery": [0, -1]}
                ax.plot(budgets, losses, LINES[how], color=colour, label=label, **ends)
        add_legend(ax, above=True)
        return ax


def _best(paths: list[Path], budget: float, counted: TeacherCost) -> Reached | None:
    reached = filter(None, (path.at_budget(budget, counted) for path in paths))
    return min(reached, key=lambda one: one.loss, default=None)


def _spent(paths: list[Path], counted: TeacherCost) -> np.ndarray:
    """By each run whose cost is known."""
    spent = np.concatenate([np.add(*path.costs(counted)) for path in paths])
    return spent[np.isfinite(spent)]
