"""The statistics behind verdicts and comparison tables."""

import math

import numpy as np
from scipy.special import stdtrit


def standard_error(sample: np.ndarray) -> float:
    """Of the mean. Infinite for fewer than two numbers."""
    return float(sample.std(ddof=1)) / math.sqrt(len(sample)) if len(sample) > 1 else math.inf


def margin(sample: np.ndarray, probability: float = 0.975) -> float:
    """The true mean is above `sample.mean() - margin` with this probability, by Student's t."""
    if len(sample) < 2:
        return math.inf
    return float(stdtrit(len(sample) - 1, probability)) * standard_error(sample)
