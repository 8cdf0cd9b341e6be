"""Correlation of predictions with labels. It is NaN where either side is constant."""

import math

import numpy as np
from numpy.typing import ArrayLike


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    x, y = (np.asarray(values, np.float64) for values in (first, second))
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else math.nan


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    return pearson(_ranks(first), _ranks(second))


def _ranks(values: ArrayLike) -> np.ndarray:
    """Equal values share the mean of their ranks, and NaN has none."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (counts.cumsum() - (counts - 1) / 2)[index])
