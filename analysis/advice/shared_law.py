"""One form of law for all the variants of a contest, fitted to each."""

from collections.abc import Sequence

import numpy as np

from analysis.advice.multiplier import frontier
from analysis.errors import AnalysisError
from analysis.fitting.procedure import fit
from analysis.fitting.result import Fit
from analysis.laws import find_law
from analysis.summary import listing
from analysis.tables.grid import LINE_HALF_WIDTH, why_no_split
from analysis.tables.yardsticks import Groups

LAWS = ("additive", "saturating-flops", "power-flops")
EXPONENTS = {"alpha", "beta"}
FEWEST_RUNS = 4  # for a saturating law, with one to spare


def richest_law(groups: Groups, baseline: str) -> tuple[dict[str, Fit], list[str]]:
    """The first whose exponents the runs determine, for the baseline and half the variants.

    It is one law for all, since a variant at its best size would have the advantage of one as it was run.
    """
    has_grids = all(len(runs) > 5 and not why_no_split(runs) for runs in groups.values())
    *richer, plainest = LAWS if has_grids else LAWS[1:]

    def noted(remarks: list[str], passed_over: Sequence[str]) -> list[str]:
        note = f"The runs are too few or too noisy to fit a richer law ({listing(passed_over)})."
        return [note, *remarks] if passed_over else remarks

    for number, law in enumerate(richer):
        fits, remarks = fit_all(groups, law)
        sure = [name for name, each in fits.items() if not any(map(each.is_vague, EXPONENTS & {*each.draws}))]
        if baseline in sure and 2 * len(sure) >= len(groups):
            return fits, noted(remarks, richer[:number])
    fits, remarks = fit_all(groups, plainest)
    return fits, noted(remarks, richer)


def fit_all(groups: Groups, law: str) -> tuple[dict[str, Fit], list[str]]:
    fits, remarks = {}, []
    if find_law(law).inputs == ("flops",):
        groups, remarks = _at_shared_ratios(groups)
    for name, runs in groups.items():
        try:
            fitted = fit(runs, law, resamples=500)
            frontier(fitted.without_resamples(), np.geomspace(runs["flops"].min(), runs["flops"].max(), 2))
            fits[name] = fitted
        except AnalysisError as error:
            remarks.append(f"{name} has no law to compare by. {error}")
    return fits, remarks


def _at_shared_ratios(groups: Groups) -> tuple[Groups, list[str]]:
    """A law in FLOPs alone would credit a variant with a better ratio of tokens to parameters."""
    ratios = {name: np.log(runs["tokens"] / runs["params"]) for name, runs in groups.items()}
    shared = {
        name: np.all(
            [(abs(own[:, None] - other) < LINE_HALF_WIDTH).any(axis=1) for other in ratios.values()], 0
        )
        for name, own in ratios.items()
    }
    if all(rows.all() for rows in shared.values()):
        return groups, []
    if min(rows.sum() for rows in shared.values()) < FEWEST_RUNS:
        return groups, ["The variants differ in tokens per parameter, and the multiplier includes that."]
    return {name: runs.take(shared[name]) for name, runs in groups.items()}, [
        "Only the runs at tokens per parameter that every variant has are compared."
    ]
