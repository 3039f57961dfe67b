"""What a run claims, and the hypothesis test behind it."""

import math
from typing import NamedTuple

import numpy as np

from torch_ami.core.stats import margin

_TAIL_PROBABILITY = 0.025  # beyond each end of a 95% confidence interval


class Verdict(NamedTuple):
    """How the selected policy compares with the base policy `against`.

    `gain`, `low` and `high` come from `pairs` held-out pairs of episodes, which neither trained nor screened the
    policy. All three are 0 if that base policy itself is selected. With no pairs, `gain` is NaN.
    """

    against: str | None  # None if no base policy has been evaluated
    gain: float = math.nan
    low: float = -math.inf  # with `high`, a 95% confidence interval
    high: float = math.inf
    proven: bool = False
    pairs: int = 0
    best_base_shown: bool = False  # whether `against` is significantly better than every other base policy
    more_steps: int | None = None  # if a comparison is unresolved: the approximate extra budget that would resolve it
    paired: bool = True  # whether both episodes of a pair had the same initial state. If not, their order was random
    over_limit: tuple[float, float] | None = None  # if `limit` excluded a policy: its mean cost, and the baseline's

    @property
    def unseen_failure_rate(self) -> float:
        """The 95% upper confidence bound on the rate per episode of an event that none of the `pairs` showed."""
        return 1 - 0.05 ** (1 / self.pairs) if self.pairs else 1.0


class Improvement(NamedTuple):
    """The result of one test, with the fields of `Verdict`."""

    gain: float
    low: float
    high: float
    proven: bool
    pairs: int


def compute_significance_level(total_level: float, test_number: int) -> float:
    """Returns the level of a run's test number 1, 2, ... These sum to `total_level`."""
    return total_level / (test_number * (test_number + 1))


def run_improvement_test(differences: np.ndarray, tail_margin: float, level: float, tolerance: float) -> Improvement:
    """A one-sided paired t-test, widened by the same quantile of an exponential with mean `tail_margin`.

    Args:
        differences: (n,) the candidate's returns less the baseline's, n >= 1.
        level: the significance level. At 0, nothing is proven.
        tolerance: a gain that is no larger is rounding.
    """
    gain = float(differences.mean())

    def compute_half_width(probability: float) -> float:
        return margin(differences, 1 - probability) - math.log(probability) * tail_margin

    half_width = compute_half_width(_TAIL_PROBABILITY)
    is_proven = level > 0 and gain - compute_half_width(level) > tolerance
    return Improvement(gain, gain - half_width, gain + half_width, is_proven, len(differences))
