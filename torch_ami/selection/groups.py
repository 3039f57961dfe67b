"""Statistics by group. `groups` (N,) holds indexes from 0, each of which occurs."""

import numpy as np
from scipy.special import chdtri

RELATIVE_TOLERANCE = 1e-9  # of a magnitude: any smaller difference is rounding


def sum_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(N, ...) -> (groups, ...)."""
    totals = np.zeros((groups.max(initial=-1) + 1, *values.shape[1:]))
    np.add.at(totals, groups, values)
    return totals


def center_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(N, ...) -> (N, ...), less the mean of each row's group."""
    return values - (sum_by_group(values, groups).T / np.bincount(groups)).T[groups]


def compute_moderated_variances(values: np.ndarray, groups: np.ndarray, prior_degrees_of_freedom: float) -> np.ndarray:
    """Returns (groups,) each group's variance, shrunk towards a typical one. All are 0 if no group's values vary.

    The typical variance is a median, so that one unstable policy does not inflate the others' standard errors.
    """
    degrees_of_freedom = np.bincount(groups) - 1
    squares = np.bincount(groups, np.square(center_by_group(values, groups)))
    varies = squares > RELATIVE_TOLERANCE**2 * np.bincount(groups, np.square(values))
    if not varies.any():
        return np.zeros(len(squares))
    typical = np.exp(np.median(np.log(squares[varies] / chdtri(degrees_of_freedom[varies], 0.5))))  # median-unbiased
    return (squares + prior_degrees_of_freedom * typical) / (degrees_of_freedom + prior_degrees_of_freedom)
