"""Whether the evidence lets a learned policy replace the baseline."""

import math
from collections.abc import Sequence

from torch_ami.selection.estimation import Estimates
from torch_ami.selection.record import EXPLORING, Record


def is_superior(estimates: Estimates, candidate: int, baseline: int, z_score: float) -> bool:
    """Whether `candidate` has the higher mean, and leads by `z_score` in the episodes of these two alone."""
    if not estimates.means.get(candidate, -math.inf) > estimates.means.get(baseline, math.inf):
        return False
    # An outlier in an episode with exploration says little about either.
    tail_risk = estimates.tail_risk.exclude(EXPLORING)
    return estimates.restrict((candidate, baseline), tail_risk).is_better(candidate, baseline, z_score)


def find_supporting_estimates(record: Record, candidate: int, baseline: int) -> Estimates | None:
    """Returns estimates in which `candidate` leads `baseline` by `selection_z`, or None.

    Evaluation episodes are tried alone, since a learner that is still improving understates its latest snapshot. If
    they are inconclusive, its greedy training episodes are added.
    """
    z_score, own = record.config.selection_z, record.estimate_means()
    if is_superior(own, candidate, baseline, z_score):
        return own
    pooled = record.estimate_means(with_training=True)
    if is_superior(own, baseline, candidate, z_score) or pooled.counts.get(candidate, 0) < record.config.min_pair_count:
        return None
    return pooled if is_superior(pooled, candidate, baseline, z_score) else None


def screen_candidates(record: Record, candidates: Sequence[int], baseline: int) -> int:
    """Returns the candidate to test: the first, unless another is better.

    The first has been trained most. Another must lead it by `elimination_z`, unless it trails `baseline` itself.
    """
    default, estimates = candidates[0], record.estimate_means(with_training=True)
    best = estimates.find_best(candidates)
    z_score = (
        0.0 if is_superior(estimates, baseline, default, record.config.selection_z) else record.config.elimination_z
    )
    return best if best is not None and estimates.is_better(best, default, z_score) else default
