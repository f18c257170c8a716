"""One law for a method's accuracy in parameters N, training tokens D and samples k."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax

from analysis.arrays import Array, PointPerFit, Rows
from analysis.counts import format_count
from analysis.errors import AnalysisError
from analysis.laws.law import typical
from analysis.sampling.comparisons import against_greedy
from analysis.sampling.intervals import LEVEL, TAIL
from analysis.sampling.methods import LABELS, OWN_ROWS
from analysis.sampling.result import Curves
from analysis.summary import Block, Summarised, format_range, json_safe, listing
from analysis.tables.grid import LINE_HALF_WIDTH, count_distinct

type Point = Float[np.ndarray, "coefficients"]

FORMULA = "-log accuracy = h (f + (1 - f) k^(-gamma h^-delta)), where h = E + A/N^alpha + B/D^beta"
# Each one's bounds. During the search, A and B are the terms at the table's typical N and D.
BOUNDS = {
    "E": (0, 30),
    "A": (0, 100),
    "B": (0, 100),
    "alpha": (0.01, 4),
    "beta": (0.01, 4),
    "gamma": (0, 3),
    "delta": (-1, 2),
    "f": (0, 3),
}
STARTS, REFITS = 8, 100
STEP = 1e-7
LEAST_MODELS = 7  # two more than h has coefficients
LEAST_ABLE = 3  # models that beat guessing; one or two of many may seem to by luck
NEAR = 0.15  # on the stabilised scale: 0.35 to 0.65 around a half
POOR_FIT = 0.05  # root-mean-square error in accuracy


def _law(point: Array, size: Array, data: Array, k: Array) -> Array:
    """`size` and `data` are N and D over their typical values."""
    floor, size_term, data_term, alpha, beta, gamma, delta, plateau = point
    height = np.maximum(floor + size_term * size**-alpha + data_term * data**-beta, 1e-9)
    return np.exp(-height * (plateau + (1 - plateau) * np.exp(-gamma * height**-delta * np.log(k))))


def _effective(k: Array, method: str) -> Array:
    """Two votes that differ tie, so a majority of two is exactly as good as one sample."""
    return np.maximum(k - 1, 1) if method == "majority" else k


def _stabilised(accuracy: Array) -> Array:
    """The scale on which a proportion's noise is about the same at any level."""
    return np.arcsin(np.sqrt(accuracy))


@dataclass(frozen=True, repr=False, eq=False)
class JointFit(Summarised):
    curves: Curves
    method: str
    points: pd.DataFrame  # model, params, train_tokens, k, effective_k, accuracy
    fits: PointPerFit  # row 0 is the estimate, the others are refits to resampled models
    held_out_error: float  # the mean error on the largest size, when fitted without it

    def evaluate(self, params: Array, tokens: Array, k: Array, fit: int = 0) -> Array:
        size, data = params / typical(self["params"]), tokens / typical(self["train_tokens"])
        return _law(self.fits[fit], size, data, _effective(k, self.method))

    @property
    def formula(self) -> str:
        return FORMULA + (", and k stands for max(k - 1, 1)" if self.method == "majority" else "")

    def __getitem__(self, column: str) -> Rows:
        return self.points[column].to_numpy(float)

    @cached_property
    def fitted(self) -> Rows:
        return self.evaluate(self["params"], self["train_tokens"], self["k"])

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean((self.fitted - self["accuracy"]) ** 2)))

    def error_near(self, accuracy: Rows) -> Rows:
        """The error on the points of like accuracy. Those near zero are easy to fit, and flatter the mean."""
        distance = abs(_stabilised(self.fitted) - _stabilised(accuracy)[:, None])
        return np.sqrt(softmax(-((distance / NEAR) ** 2), axis=1) @ (self.fitted - self["accuracy"]) ** 2)

    @property
    def coefficients(self) -> pd.DataFrame:
        """Each one's value, low and high."""
        fits = pd.DataFrame(self.fits.round(10), columns=list(BOUNDS))  # one at its bound is 0, not 1e-17
        fits["A"] *= typical(self["params"]) ** fits.alpha
        fits["B"] *= typical(self["train_tokens"]) ** fits.beta
        return pd.DataFrame(
            {"value": fits.iloc[0], "low": fits.quantile(TAIL), "high": fits.quantile(1 - TAIL)}
        )

    @property
    def warnings(self) -> list[str]:
        worst = np.nanmax([self.error, self.held_out_error])
        warnings = []
        if (found := against_greedy(self.curves.models.values(), self.method)) and found["low"] <= 0:
            warnings.append(
                f"One greedy reply scores {found['against']:.3f} on these models, and {LABELS[self.method]} "
                f"at the largest k {found['accuracy']:.3f}. Sampling shows no gain over decoding greedily."
            )
        if worst > POOR_FIT:
            warnings.append(f"The law misses these curves by {worst:.2f}, so take it as a rough guide.")
        return warnings

    def summary(self) -> list[Block]:
        found = self.coefficients
        table = {
            "coefficient": found.index,
            "value": found.value.map("{:.4g}".format),
            f"{LEVEL:.0%} interval": list(map(format_range, found.low, found.high)),
        }
        check = (
            "There are too few sizes to check it on one that it has not seen."
            if np.isnan(self.held_out_error)
            else f"Fitted without the largest size, {format_count(self['params'].max())}, "
            f"it misses that by {self.held_out_error:.3f} on average."
        )
        return [
            f"A joint law for {LABELS[self.method]}, from {self.points.model.nunique()} models: "
            f"{self.formula}.",
            pd.DataFrame(table),
            f"Its root-mean-square error in accuracy is {self.error:.3f}. {check}",
            *self.warnings,
        ]

    def to_dict(self) -> dict[str, Any]:
        found = self.coefficients
        return json_safe(
            {
                "method": self.method,
                "formula": self.formula,
                "coefficients": found.value.to_dict(),
                "intervals": {name: [row.low, row.high] for name, row in found.iterrows()},
                "error": self.error,
                "held_out_error": self.held_out_error,
                "notes": self.warnings,
            }
        )


def fit_joint(curves: Curves, method: str | None = None) -> JointFit:
    """Fit the measured points of one method: by default the majority vote, or else pass@k."""
    method = method or curves.main_method
    points = _points(curves, method)
    if reason := _why_undetermined(points) or _why_only_noise(curves, points):
        raise AnalysisError(f"A joint law needs {reason}.")
    rng, model = np.random.default_rng(0), pd.factorize(points.model)[0]
    even = 1 / np.bincount(model)[model]  # each model weighs the same, however long its curve
    best = _solve(points, even, _starts(points, rng))
    # The points of one curve err together. Weights, unlike draws, never lose a size altogether.
    refits = [
        _solve(points, even * rng.exponential(size=model.max() + 1)[model], [best]) for _ in range(REFITS)
    ]

    held_out_error, smaller = np.nan, (points.params < 0.9 * points.params.max()).to_numpy()
    if not _why_undetermined(points[smaller]):
        blind = _solve(points, even * smaller, _starts(points[smaller], rng))
        held_out_error = float(abs(_law(blind, *_inputs(points)) - points.accuracy)[~smaller].mean())
    return JointFit(curves, method, points, np.array([best, *refits]), held_out_error)


def _points(curves: Curves, method: str) -> pd.DataFrame:
    curves.require(method)
    if method in OWN_ROWS:
        raise AnalysisError(f"A joint law is in the number of ordinary samples, which {method!r} is not.")
    points = curves.points[(curves.points.method == method) & ~curves.points.forecast]
    models = [curves.models[name].samples for name in points.model]
    points = points[["model", "k", "accuracy"]].assign(
        effective_k=_effective(points.k.to_numpy(), method),
        params=[samples.training.params for samples in models],
        train_tokens=[samples.training.tokens for samples in models],
    )
    if len(lacking := points.model[~((points.params > 0) & (points.train_tokens > 0))].unique()):
        raise AnalysisError(
            f"A joint law needs columns params and train_tokens, lacking for {listing(lacking, 3)}."
        )
    for header, values in pd.DataFrame([samples.settings for samples in models]).items():
        if values.nunique() > 1:
            raise AnalysisError(
                f"The column {header!r} holds {listing(map(repr, values.unique()))}, which one law should "
                f"not span. Take one with --where '{header}={values.iloc[0]}'."
            )
    return points


def _why_undetermined(points: pd.DataFrame) -> str | None:
    params, tokens = points.params.to_numpy(), points.train_tokens.to_numpy()
    if points.k.nunique() < 4:
        return "at least 4 measured values of k"
    if (
        min(count_distinct(params), count_distinct(tokens)) < 3
        or count_distinct(params, tokens) < LEAST_MODELS
    ):
        return f"at least {LEAST_MODELS} models, with 3 sizes and 3 numbers of training tokens among them"
    trend = np.polyval(np.polyfit(np.log(params), np.log(tokens), 1), np.log(params))
    if abs(np.log(tokens) - trend).max() < 2 * LINE_HALF_WIDTH:
        return "models whose training tokens do not just follow their size"
    return None if np.ptp(points.accuracy.to_numpy()) > 0 else "accuracies that differ"


def _why_only_noise(curves: Curves, points: pd.DataFrame) -> str | None:
    """The law would fit noise as readily as a trend, and pass@k rises with k even for a guess."""
    models = [curves.models[name] for name in points.model.unique()]
    if (able := sum(model.beats_guessing for model in models)) < LEAST_ABLE:
        return f"at least {LEAST_ABLE} models that measurably beat guessing, and this has {able or 'none'}"
    if max(model.one_sample.low for model in models) <= min(model.one_sample.high for model in models):
        return "models whose accuracies differ by more than their noise"
    return None


def _inputs(points: pd.DataFrame) -> tuple[Rows, Rows, Rows]:
    params, tokens, k = points[["params", "train_tokens", "effective_k"]].to_numpy(float).T
    return params / typical(params), tokens / typical(tokens), k


def _starts(points: pd.DataFrame, rng: np.random.Generator) -> list[Point]:
    height = -np.log(np.clip(points.accuracy[points.k == points.k.min()].mean(), 1e-9, 0.99))
    return [
        np.array([*height * rng.dirichlet([1, 1, 1]), *rng.uniform(0.1, 0.8, 3), 0.2, rng.uniform(0, 0.8)])
        for _ in range(STARTS)
    ]


def _solve(points: pd.DataFrame, weights: Rows, starts: list[Point]) -> Point:
    from scipy.optimize import least_squares  # slow to import, and every report imports this module

    inputs, target, scale = _inputs(points), _stabilised(points.accuracy.to_numpy()), np.sqrt(weights)

    def residuals(point: Array) -> Array:
        return scale * (_stabilised(_law(point, *inputs)) - target)

    def jacobian(point: Point) -> Array:
        """Forward differences, all in one evaluation of the law. Its overhead is most of the fit's time."""
        moved = (point + STEP * np.eye(len(point))).T[..., None]
        return ((residuals(moved) - residuals(point)) / STEP).T

    bounds = tuple(np.transpose(list(BOUNDS.values())))
    options: dict[str, Any] = {"jac": jacobian, "bounds": bounds, "ftol": 1e-6, "max_nfev": 200}
    found = [least_squares(residuals, start, **options) for start in starts]
    return min(found, key=lambda result: result.cost).x
