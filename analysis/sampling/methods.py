"""The ways to turn k samples into one result, and which of them a model's columns allow."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import log_expit

from analysis.arrays import Array, Ks, ProblemsPerK
from analysis.errors import AnalysisError
from analysis.sampling.exact import best_of_n, pass_at_k
from analysis.sampling.samples import Samples
from analysis.sampling.votes import Vote

type Estimator = Callable[[Ks], ProblemsPerK]

LABELS = {
    "pass": "pass@k (oracle)",
    "majority": "majority vote",
    "best_of_n": "best-of-n",
    "weighted": "weighted vote",
    "pass_sound": "sound pass@k (oracle)",
    "search": "beam search",
    "budget": "thinking budget",
    "greedy": "greedy decoding",
}
ORACLES = ("pass", "pass_sound")
SCORED = ("best_of_n", "weighted", "search")  # these pay for the verifier
OWN_ROWS = ("search", "budget", "greedy")  # measured on rows of their own, not on subsets of k samples
# The logarithm of a vote's weight, from its score.
WEIGHTS: dict[str, Callable[[Array], Array]] = {"score": np.log, "exp": np.asarray, "sigmoid": log_expit}


def estimators(
    samples: Samples, majority: Vote | None, weights: str | None, empty_abstains: bool
) -> tuple[dict[str, Estimator], list[str]]:
    """Each method that applies, and what a reader should know of it."""
    found: dict[str, Estimator] = {"pass": partial(pass_at_k, samples)}
    notes = []
    if majority:
        found["majority"] = majority.accuracy
        notes += _notes_on_answers(samples, empty_abstains)
    if samples.score is not None:
        ranked = samples
        if empty_abstains and samples.answer is not None:  # a chain that loops has a high log-probability
            ranked = replace(samples, score=np.where(samples.answer < 0, -np.inf, samples.score))
        found["best_of_n"] = partial(best_of_n, ranked)
    if samples.answer is not None and samples.score is not None:
        rule, note = _weighting(samples.score, weights)
        notes += note
        if rule:
            with np.errstate(divide="ignore"):
                found["weighted"] = Vote(samples, WEIGHTS[rule](samples.score), empty_abstains).accuracy
    if samples.sound is not None:
        found["pass_sound"] = partial(pass_at_k, replace(samples, c=samples.sound))
    return found, notes


def _weighting(score: Array, asked: str | None) -> tuple[str | None, list[str]]:
    if asked and asked not in WEIGHTS:
        raise AnalysisError(f"Weights are one of {', '.join(WEIGHTS)}, not {asked!r}.")
    if asked == "score" and score.min() < 0:
        raise AnalysisError("Negative scores cannot weigh votes. Give --weights exp or sigmoid.")
    if asked or score.min() >= 0:
        return asked or "score", []
    if score.max() <= 0:
        return "exp", [
            "No score is positive, so they are taken as log-probabilities: a vote weighs exp(score)."
        ]
    return None, ["Scores have both signs, so the weighted vote needs --weights exp or sigmoid."]


def _notes_on_answers(samples: Samples, empty_abstains: bool) -> list[str]:
    assert samples.answer is not None and samples.correct is not None
    starts, notes = samples.answer_starts, []
    ever, always = (join.reduceat(samples.correct, starts) for join in (np.logical_or, np.logical_and))
    if (samples.answer < 0).any() and not empty_abstains:
        notes.append("Empty answers vote as one answer, and can win. --empty-abstains changes that.")
    if (ever != always).any():
        notes.append(
            "Some answers are marked both right and wrong. One that wins earns its share marked right."
        )
    if np.bincount(samples.problem[starts][ever], minlength=1).max() > 1:
        notes.append(
            "Some problems have several right answers. Texts that differ vote apart, even 1 and 1.0."
        )
    return notes
