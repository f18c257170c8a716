"""What guessing alone would score."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from analysis.arrays import Array
from analysis.sampling.samples import Samples

LEAST_PROBLEMS = 10
CLOSED = 0.99  # the share of answers that recur in other problems, where a task has a fixed set of them
MATTERS = 0.05


@dataclass(frozen=True, eq=False)
class Chance:
    choices: Float[np.ndarray, "problems"]  # or one number for all of them

    def accuracy(self, k: Array | int = 1) -> Array:
        """pass@k. More guesses help no method that lacks an oracle."""
        choices, problems = np.unique(self.choices, return_counts=True)
        return (1 - (1 - 1 / choices) ** np.asarray(k)[..., None]) @ problems / problems.sum()

    @property
    def one_in(self) -> int:
        return round(1 / float(self.accuracy()))


def find_chance(samples: Samples, asked: int | None, most_k: int) -> Chance | None:
    """From the user's word, or else the table's column, or else the answers themselves."""
    if samples.choices is not None and not asked:
        return Chance(samples.choices) if np.isfinite(samples.choices).any() else None
    choices = asked or _count_choices(samples, most_k)
    return Chance(np.array([float(choices)])) if choices else None


def _count_choices(samples: Samples, most_k: int) -> int | None:
    """The size of the set that answers come from, if the table shows one and it is small enough to matter."""
    if samples.answer is None or samples.answers_are_ids or len(samples.n) < LEAST_PROBLEMS:
        return None
    answers = samples.answer[samples.answer_starts]
    problems_per_answer = np.bincount(answers[answers >= 0])
    shared = problems_per_answer[problems_per_answer > 1]
    if len(shared) < 2 or shared.sum() < CLOSED * problems_per_answer.sum():
        return None
    # A model far below chance has merely collapsed onto a few of the possible answers.
    if (samples.c / samples.n).mean() < 0.5 / len(shared):
        return None
    return len(shared) if 1 - (1 - 1 / len(shared)) ** most_k >= MATTERS else None
