"""A margin for rare events that a candidate's own episodes may have missed."""

from typing import NamedTuple, Self

import numpy as np


class Outliers(NamedTuple):
    """The returns of one sample that lie beyond Tukey's fences, by their distance from the fence, largest first."""

    losses: np.ndarray
    gains: np.ndarray
    episode_count: int

    @classmethod
    def find(cls, returns: np.ndarray, fence: float) -> Self:
        ordered, last = np.sort(returns), len(returns) - 1
        lower, upper = np.interp([0.25 * last, 0.75 * last], np.arange(len(returns)), ordered)  # np.quantile is slow
        low, high = lower - fence * (upper - lower), upper + fence * (upper - lower)
        return cls(low - ordered[ordered < low], ordered[ordered > high][::-1] - high, len(returns))


class TailRisk(NamedTuple):
    """If events of size L occur once in m episodes of some sample, a mean of n episodes may be off by L / (m + n).

    That is the posterior mean after n episodes without the event, under an exponential prior with mean 1 / m on its
    rate. The maximum over samples, and over the j largest outliers, keeps small events from hiding a large one.
    """

    outliers: dict[int, Outliers]  # by group, for those that have any

    @classmethod
    def estimate(cls, returns: np.ndarray, groups: np.ndarray, fence: float) -> Self:
        """`groups` (N,) splits `returns` (N,) into samples, one for each policy."""
        found = {group: Outliers.find(returns[groups == group], fence) for group in np.unique(groups).tolist()}
        return cls({group: own for group, own in found.items() if len(own.losses) or len(own.gains)})

    def exclude(self, group: int) -> TailRisk:
        return TailRisk({other: own for other, own in self.outliers.items() if other != group})

    def compute_margin(self, candidate_count: int, baseline_count: int) -> float:
        """Returns what a candidate's unseen losses and a baseline's unseen gains may take from their difference."""
        losses = (
            _compute_unseen_effect(own.losses, own.episode_count, candidate_count) for own in self.outliers.values()
        )
        gains = (_compute_unseen_effect(own.gains, own.episode_count, baseline_count) for own in self.outliers.values())
        return max(losses, default=0.0) + max(gains, default=0.0)


def _compute_unseen_effect(sizes: np.ndarray, sample_count: int, own_count: int) -> float:
    if not len(sizes):
        return 0.0
    return float((sizes.cumsum() / (sample_count + own_count * np.arange(1, len(sizes) + 1))).max())
