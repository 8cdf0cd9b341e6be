"""Correlation of predictions with labels. It is NaN where either side is constant."""

import math

import numpy as np
from numpy.typing import ArrayLike


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    x, y = (np.asarray(values, np.float64) for values in (first, second))
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else math.nan


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    from scipy.stats import rankdata

    return pearson(rankdata(first), rankdata(second))
