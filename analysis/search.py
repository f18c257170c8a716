"""Searches over a positive quantity, for a whole array of problems at once."""

from collections.abc import Callable

import numpy as np

from analysis.arrays import Array

EXACT = 11  # rounds of `least`, each of which narrows the range fivefold


def least(
    function: Callable[[Array], Array], low: Array | float, high: Array | float, rounds: int = EXACT
) -> Array:
    """Where in [low, high] a function with one valley is least. It is called with a new first axis."""
    for _ in range(rounds):
        grid = np.geomspace(low, high, 11)
        values = function(grid)
        best = np.where(np.isnan(values), np.inf, values).argmin(axis=0)[None]
        grid = np.broadcast_to(grid, values.shape)
        low = np.take_along_axis(grid, np.maximum(best - 1, 0), axis=0)[0]
        high = np.take_along_axis(grid, np.minimum(best + 1, 10), axis=0)[0]
    return np.sqrt(low * high)


def first_true(holds: Callable[[Array], Array], low: Array | float, high: Array | float) -> Array:
    """The point in [low, high] from which a condition holds, or infinity if it never does."""
    ever = holds(np.asarray(high))
    for _ in range(36):
        middle = np.sqrt(low * high)
        there = holds(middle)
        low, high = np.where(there, low, middle), np.where(there, middle, high)
    return np.where(ever, high, np.inf)
