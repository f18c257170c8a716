"""The samples of one model, and what they cost."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from analysis.arrays import Array

type PerProblem = Int[np.ndarray, "problems"]

BLOCK_SAMPLES = 1 << 20  # bounds the memory of the estimators


@dataclass(frozen=True)
class Price:
    """The mean cost of a problem, in tokens generated and in FLOPs. NaN where the table does not say."""

    tokens_per_sample: float = np.nan
    flops_per_sample: float = np.nan
    flops_per_prompt: float = 0.0  # paid once, however many samples share it
    flops_per_score: float = 0.0  # a verifier's, on one sample

    def tokens(self, k: Array) -> Array:
        return k * self.tokens_per_sample

    def flops(self, k: Array, scored: bool = False) -> Array:
        return self.flops_per_prompt + k * (self.flops_per_sample + scored * self.flops_per_score)


@dataclass(frozen=True)
class Training:
    """What made the model. NaN where the table does not say."""

    params: float = np.nan
    tokens: float = np.nan
    flops: float = np.nan


@dataclass(frozen=True, eq=False)
class Samples:
    """Arrays over samples are sorted by problem, then by answer. A table of counts has none of them."""

    model: str
    n: PerProblem
    c: PerProblem
    price: Price = Price()
    training: Training = Training()
    correct: Bool[np.ndarray, "samples"] | None = None
    answer: Int[np.ndarray, "samples"] | None = None  # equal for equal text; -1 where it is empty
    score: Float[np.ndarray, "samples"] | None = None
    sound: PerProblem | None = None  # how many samples are right in every step
    cut_off: float = np.nan  # the share of samples that the token limit ended
    choices: Float[np.ndarray, "problems"] | None = None  # of a guess; infinite where none can be right
    answers_are_ids: bool = False  # which mean nothing outside their problem
    problem_ids: PerProblem | None = None  # codes that the models of one table share
    settings: dict[str, str] = field(default_factory=dict)  # such as its variant and temperature
    notes: list[str] = field(default_factory=list)

    @property
    def most_k(self) -> int:
        """Beyond this some problems would have to be dropped, and those are often the easy ones."""
        return int(self.n.min())

    @cached_property
    def one_sample(self) -> pd.Series:
        """The accuracy on each problem, by its id."""
        return pd.Series(self.c / self.n, self.problem_ids)

    @cached_property
    def starts(self) -> PerProblem:
        return self.n.cumsum() - self.n

    @cached_property
    def problem(self) -> Int[np.ndarray, "samples"]:
        return np.arange(len(self.n)).repeat(self.n)

    @cached_property
    def answer_starts(self) -> Int[np.ndarray, "answers"]:
        """The first sample of each distinct answer to each problem."""
        assert self.answer is not None
        return np.flatnonzero(changes(self.problem) | changes(self.answer))

    @cached_property
    def shuffled(self) -> Int[np.ndarray, "samples"]:
        """The positions of the samples, in random order within each problem."""
        rng, positions = np.random.default_rng(0), np.empty(self.n.sum(), np.int32)
        for n, problems in self.blocks(np.arange(len(self.n))):
            members = self.starts[problems, None] + np.arange(n)
            positions[members] = rng.permuted(members, axis=1)
        return positions

    def blocks(self, problems: PerProblem, width: int | None = None) -> Iterator[tuple[int, PerProblem]]:
        """Problems with equal n, as many at a time as fit in memory with `width` numbers each, or n."""
        problems = problems[np.argsort(self.n[problems], kind="stable")]
        for alike in np.split(problems, np.flatnonzero(changes(self.n[problems]))[1:]):
            if len(alike):
                n = int(self.n[alike[0]])
                step = max(1, BLOCK_SAMPLES // (width or n))
                yield from ((n, alike[start : start + step]) for start in range(0, len(alike), step))


@dataclass(frozen=True, eq=False)
class Draws:
    """All that a table holds of one model. Each part is a distribution of its own."""

    ordinary: Samples | None = None
    budgets: dict[float, Samples] = field(default_factory=dict)  # answers forced after so many tokens
    searches: dict[int, Samples] = field(default_factory=dict)  # by width; a sample is a whole search
    greedy: Samples | None = None

    @property
    def parts(self) -> list[Samples]:
        return [*filter(None, [self.ordinary, self.greedy]), *self.budgets.values(), *self.searches.values()]


def changes(values: Array) -> Bool[np.ndarray, "..."]:
    """Where a run of equal values starts, along the last axis."""
    starts = np.ones(values.shape, bool)
    starts[..., 1:] = values[..., 1:] != values[..., :-1]
    return starts


def run_lengths(starts: Int[np.ndarray, "runs"], total: int) -> Int[np.ndarray, "runs"]:
    return np.diff(starts, append=total)
