import random
from contextlib import suppress

import numpy as np
import pytest

from analysis.counts import format_count, format_flops, parse_count
from analysis.errors import AnalysisError


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("124M", 124_000_000),
        ("8.2b", 8_200_000_000),
        ("2e10", 20_000_000_000),
        (" 20 k", 20_000),
        ("1T", 10**12),
        ("1,000,000", 1_000_000),
        ("1_000", 1000),
        ("7 billion", 7_000_000_000),
        (5.76e23, 5.76e23),
        (12, 12),
    ],
)
def test_counts_are_exact(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["", "big", "1,5M", "0,125B", "-3", "nan", "1e999", "3x", True])
def test_anything_else_is_refused(text):
    with pytest.raises(AnalysisError, match="not a count"):
        parse_count(text)


@pytest.mark.parametrize(
    ("count", "text"),
    [(124e6, "124M"), (1.3e9, "1.3B"), (52_096, "52.1k"), (999_900, "1M"), (5.76e23, "5.76e23")],
)
def test_formatting(count, text):
    assert format_count(count) == text


def test_flops_always_have_an_exponent():
    texts = [format_flops(flops) for flops in (0, 539e6, 455e9, 1e13, 4.15e15, 9.999e19)]
    assert texts == ["0", "5.39e8", "4.55e11", "1e13", "4.15e15", "1e20"]


def test_formatted_counts_read_back_to_three_digits():
    for count in 10 ** np.random.default_rng(0).uniform(0, 27, 500):
        assert parse_count(format_count(count)) == pytest.approx(count, rel=5e-3)


def test_any_spelling_is_exact_and_any_slip_is_a_count_or_a_message():
    draw = random.Random(0)
    for _ in range(2000):
        digits, (suffix, power) = (
            draw.randrange(1, 10**6),
            draw.choice([("", 0), ("k", 3), ("M", 6), (" bn", 9)]),
        )
        number = draw.choice(
            [f"{digits}", f"{digits:,}", f"{digits:_}", f"{digits / 1000}e3", f"{digits:.5E}"]
        )
        text = number + suffix
        assert parse_count(text) == digits * 10**power
        at = draw.randrange(len(text))
        with suppress(AnalysisError):
            assert 0 <= parse_count(text[:at] + draw.choice(".,_-+e9 x") + text[at:]) < np.inf
