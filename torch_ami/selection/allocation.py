"""Which candidates get the next evaluation episodes: racing, in randomized blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_ami.selection.config import SelectionConfig
from torch_ami.selection.estimation import Estimates

MIN_EPISODE_COUNT = 2  # for a variance


class Assignment(NamedTuple):
    """One evaluation episode."""

    candidate: int
    start: int  # the index of its initial state


def find_contenders(estimates: Estimates, candidates: Sequence[int], config: SelectionConfig) -> list[int]:
    """Returns the best candidate and each that may be better by more than the indifference zone, least sampled first.

    No elimination is permanent, since the list is derived anew from all the episodes.
    """
    best = estimates.find_best(candidates)

    def is_contender(candidate: int) -> bool:
        if best is None or candidate == best or estimates.counts.get(candidate, 0) < MIN_EPISODE_COUNT:
            return True
        indifference = config.indifference * estimates.get_std(best) + estimates.tolerance
        return estimates.compute_lower_bound(best, candidate, config.elimination_z) < -indifference

    return sorted(filter(is_contender, candidates), key=lambda candidate: estimates.counts.get(candidate, 0))


def select_by_upper_bound(estimates: Estimates, candidates: Sequence[int], config: SelectionConfig) -> int:
    """Returns the first candidate with too few episodes for a variance, or else the highest upper confidence bound."""

    def compute_upper_bound(candidate: int) -> float:
        if (count := estimates.counts.get(candidate, 0)) < MIN_EPISODE_COUNT:
            return math.inf
        uncertainty = estimates.compute_standard_error(candidate) + estimates.tail_risk.compute_margin(count, count)
        return estimates.means[candidate] + config.elimination_z * uncertainty

    return max(candidates, key=compute_upper_bound)


def randomize_blocks(candidates: Sequence[int], first_start: int, block_count: int, seed: int) -> list[Assignment]:
    """Each candidate gets each of `block_count` start indexes. The random order makes drift affect all alike."""
    blocks = np.random.default_rng([seed, first_start]).permuted(np.tile(candidates, (block_count, 1)), axis=1)
    return [Assignment(each, first_start + index) for index, block in enumerate(blocks.tolist()) for each in block]
