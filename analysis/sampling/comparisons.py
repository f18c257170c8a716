"""Differences in accuracy on the same problems: one variant against another, a method against one sample."""

import re
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd

from analysis.sampling.families import Family
from analysis.sampling.intervals import paired
from analysis.sampling.methods import OWN_ROWS
from analysis.sampling.model_curves import ModelCurves
from analysis.sampling.samples import Samples
from analysis.tables.headers import words_of

BASELINES = ("direct", "base", "baseline")
CHOOSERS = ("majority", "best_of_n", "weighted", "search", "greedy")  # the methods that need no oracle
SAME_SCALE = 0.05  # variants round their widths and their steps differently
MAY_DIFFER = re.compile(r"variant|scorer|verifier|max( new)? tokens")


def against_baseline(models: Iterable[ModelCurves]) -> pd.DataFrame:
    """One sample of each variant against one of the baseline, at equal size and training tokens."""
    sampled = [model.samples for model in models if model.draws.ordinary and _variant(model.samples)]
    variants = list(dict.fromkeys(map(_variant, sampled)))
    baseline = min(variants, key=lambda name: name.lower() not in BASELINES, default="")
    rows = []
    for own, base in product(sampled, [samples for samples in sampled if _variant(samples) == baseline]):
        if _variant(own) != baseline and _are_peers(own, base):
            both = _on_shared_problems(own.one_sample, base.one_sample)
            if len(both):
                names = {"variant": _variant(own), "baseline": baseline, "model": own.model}
                scale = {"params": own.training.params, "train_tokens": own.training.tokens}
                cost = own.price.flops(np.array(1)) / base.price.flops(np.array(1))
                rows.append(names | scale | _difference(both) | {"flops_ratio": float(cost)})
    return pd.DataFrame(rows)


def against_one_sample(families: Sequence[Family]) -> pd.DataFrame:
    """Each method at its last k, averaged over a family's models: the best of them would be ahead by luck."""
    rows = []
    for family, method in product(families, CHOOSERS):
        by_k: dict[int, list[pd.DataFrame]] = {}
        for model in [model for model in family.models.values() if method in model.last]:
            k = int(model.measured(method).k.max())
            both = _on_shared_problems(model.last[method], model.samples.one_sample)
            if len(both) and (k > 1 or method in OWN_ROWS):
                by_k.setdefault(k, []).append(both)
        for k, pairs in by_k.items():
            each = pd.DataFrame(map(_difference, pairs))
            mean = (
                _difference(pd.concat(pairs).groupby(level=0).mean())
                if len(pairs) > 1
                else _difference(pairs[0])
            )
            counts = {
                "models": len(each),
                "better": int((each.low > 0).sum()),
                "worse": int((each.high < 0).sum()),
            }
            rows.append({"family": family.name, "method": method, "k": k} | mean | counts)
    return pd.DataFrame(rows)


def against_greedy(models: Iterable[ModelCurves], method: str) -> dict[str, float] | None:
    """A method at its last k, averaged over models. Beating one sample may only undo its noise."""
    pairs = [
        _on_shared_problems(model.last[method], model.last["greedy"])
        for model in models
        if {method, "greedy"} <= model.last.keys()
    ]
    return _difference(pd.concat(pairs).groupby(level=0).mean()) if any(map(len, pairs)) else None


def _variant(samples: Samples) -> str:
    return next((value for header, value in samples.settings.items() if words_of(header) == "variant"), "")


def _are_peers(one: Samples, other: Samples) -> bool:
    scales = [(samples.training.params, samples.training.tokens) for samples in (one, other)]
    return np.allclose(scales[0], scales[1], rtol=SAME_SCALE) and all(
        value == other.settings.get(header) or MAY_DIFFER.fullmatch(words_of(header))
        for header, value in one.settings.items()
    )


def _on_shared_problems(own: pd.Series, other: pd.Series) -> pd.DataFrame:
    return pd.concat({"own": own, "other": other}, axis="columns", join="inner")


def _difference(both: pd.DataFrame) -> dict[str, float]:
    means = {"accuracy": float(both.own.mean()), "against": float(both.other.mean())}
    return means | paired(both.own - both.other) | {"problems": len(both)}
