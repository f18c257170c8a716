"""The compute multiplier: how many times more FLOPs the baseline needs to match a variant's loss."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import pandas as pd

from analysis.advice.allocation import best_splits
from analysis.arrays import Array
from analysis.counts import Counts, format_count, positive_counts
from analysis.errors import AnalysisError
from analysis.fitting.procedure import fit
from analysis.fitting.resampling import LEVEL
from analysis.fitting.result import Fit
from analysis.laws import find_law
from analysis.summary import Block, Summarised, format_range, listing, records
from analysis.tables import Runs, Table, read_groups
from analysis.tables.folder import is_study
from analysis.tables.grid import LINE_HALF_WIDTH, why_no_split
from analysis.tables.reader import Reading

LARGEST_MULTIPLIER = 1e4
FEWEST_RUNS = 4  # for a saturating law, with one to spare


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Summarised):
    baseline: str
    multipliers: pd.DataFrame  # variant, flops, loss, multiplier, low, high, extrapolated
    fits: dict[str, Fit]
    remarks: list[str]  # on the variants and runs that are not compared

    @property
    def notes(self) -> list[str]:
        law = self.fits[self.baseline].law
        sizing = "as it was run" if law.inputs == ("flops",) else "at its best size"
        return [
            f"A multiplier of 2 means that {self.baseline} needs twice the FLOPs for the same loss, "
            f"with each {sizing} ({law.name} law). "
            "The losses must be on the same text with the same tokenizer, or in bits per byte.",
            *self.remarks,
            *(f"{name}: {caveat}" for name, each in self.fits.items() for caveat in each.runs.caveats()),
        ]

    def summary(self) -> list[Block]:
        rows = self.multipliers
        table = {
            "variant": rows.variant,
            "flops": rows.flops.map(format_count) + np.where(rows.extrapolated, " (extrapolated)", ""),
            "multiplier": rows.multiplier.map(lambda x: f"{x:.3g}" if np.isfinite(x) else "out of reach"),
            f"{LEVEL:.0%} interval": [
                format_range(*ends, "{:.3g}".format) for ends in zip(rows.low, rows.high, strict=True)
            ],
        }
        return [pd.DataFrame(table), *self.notes]

    def to_dict(self) -> dict[str, Any]:
        return {"baseline": self.baseline, "multipliers": records(self.multipliers), "notes": self.notes}


def compare(
    table: Table,
    *,
    by: str | Sequence[str] | None = None,
    baseline: str | None = None,
    flops: Counts = (),
    law: str | None = None,
    **reading: Unpack[Reading],
) -> Comparison:
    """Each variant against the baseline, by default at the middle and top of the FLOPs that all cover."""
    groups = {name: runs.tuned() for name, runs in read_groups(table, by, **reading).items()}
    if len(groups) < 2:
        raise AnalysisError(
            "A comparison needs two variants. Name the column that holds them with --group-by."
        )
    if baseline is None:
        baseline = next((name for name in groups if name.lower() in ("base", "baseline")), next(iter(groups)))
    if baseline not in groups:
        raise AnalysisError(f"There is no variant {baseline!r}. The table has {listing(groups)}.")
    _require_comparable_losses(table, groups)
    remarks = []
    for name in [name for name in groups if name != baseline and len(groups[name]) < FEWEST_RUNS]:
        if len(groups) > 2:
            remarks.append(f"{name} is left out: it has {len(groups.pop(name))} usable runs.")
    if law is None:
        has_grids = all(len(runs) > 5 and not why_no_split(runs) for runs in groups.values())
        law = "additive" if has_grids else "saturating-flops"
    if find_law(law).inputs == ("flops",):
        groups, remark = _at_shared_ratios(groups)
        remarks += remark
    fits = {name: _fit_variant(name, runs, law) for name, runs in groups.items()}

    smallest = max(runs["flops"].min() for runs in groups.values())
    largest = min(runs["flops"].max() for runs in groups.values())
    budgets = np.array(positive_counts("flops", flops) or [np.sqrt(smallest * largest), largest])
    rows = [
        _multipliers(fits[baseline], fits[name], budgets).assign(variant=name)
        for name in fits
        if name != baseline
    ]
    return Comparison(baseline, pd.concat(rows, ignore_index=True), fits, remarks)


def _at_shared_ratios(groups: dict[str, Runs]) -> tuple[dict[str, Runs], list[str]]:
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


def _require_comparable_losses(table: Table, groups: dict[str, Runs]) -> None:
    def differ_in(label: str) -> bool:
        return len({name for runs in groups.values() for name in runs[label]}) > 1

    per_byte = re.search("bpb|byte", next(iter(groups.values())).headers["loss"], re.I)
    if differ_in("tokenizer") and not per_byte:
        raise AnalysisError(
            "These variants have different tokenizers, so their losses per token cannot be compared. "
            "Use bits per byte, as in --column loss=bits_per_byte."
        )
    # A sweep, which names its trunks, measures loss on the training corpus. Others may share a test set.
    if differ_in("corpus") and (is_study(table) or differ_in("trunk")):
        raise AnalysisError("These variants' losses are on different corpora, so they cannot be compared.")


def _fit_variant(name: str, runs: Runs, law: str) -> Fit:
    try:
        return fit(runs, law, resamples=500)
    except AnalysisError as error:
        raise AnalysisError(f"Variant {name!r}: {error}") from error


def _frontier(fit: Fit, flops: Array) -> Array:
    """The least loss at each budget; the last axis is the best fit and its resamples."""
    return (
        fit.evaluate_draws(flops=flops[:, None])
        if fit.law.inputs == ("flops",)
        else best_splits(fit, flops)[2]
    )


def _multipliers(baseline: Fit, variant: Fit, budgets: Array) -> pd.DataFrame:
    loss = _frontier(variant, budgets)
    grid = np.geomspace(budgets.min() / LARGEST_MULTIPLIER, budgets.max() * LARGEST_MULTIPLIER, 80)
    curves = _frontier(baseline, grid)
    # Both fits drew the same random numbers; pairing them in order would cancel their errors.
    draws = min(loss.shape[1], curves.shape[1])
    partners = [0, *np.random.default_rng(0).permutation(np.arange(1, draws))]
    log_needed = np.array(
        [
            np.interp(-np.log(loss[:, draw]), -np.log(curves[:, partner]), np.log(grid), -np.inf, np.inf)
            for draw, partner in enumerate(partners)
        ]
    )
    multipliers = np.exp(log_needed) / budgets
    coarser = min(baseline.resampling, variant.resampling, key=lambda each: each.degrees_of_freedom)
    low, high = coarser.interval(multipliers, logarithmic=True)

    def outside(fit: Fit, flops: Array) -> Array:
        return (flops > 2 * fit.runs["flops"].max()) | (flops < fit.runs["flops"].min() / 2)

    extrapolated = outside(variant, budgets) | outside(baseline, budgets * multipliers[0])
    return pd.DataFrame(
        {"flops": budgets, "loss": loss[:, 0], "multiplier": multipliers[0], "low": low, "high": high}
    ).assign(extrapolated=extrapolated)
