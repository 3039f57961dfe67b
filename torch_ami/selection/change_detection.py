"""Change-point detection on a series of returns."""

import math
from dataclasses import dataclass

import numpy as np

from torch_ami.selection.record import EXPLORING, Record


@dataclass(frozen=True)
class ChangeDetectionConfig:
    """The hyperparameters of `detect_decrease`.

    Attributes:
        min_window, max_window: lengths of the latest segment that is compared with the returns before it.
        history_length: returns that are used in all.
        tests_per_episode: the Bonferroni factor of the threshold, which keeps false alarms rare in a long run.
    """

    min_window: int = 6
    max_window: int = 64
    history_length: int = 192
    tests_per_episode: int = 20


def detect_change(record: Record, config: ChangeDetectionConfig) -> bool:
    """Whether the returns have decreased of the candidate, or the learner, that had the latest episode."""
    candidates, returns = record["candidates"], record.adjusted_returns
    if record.is_evaluation[-1]:
        return detect_decrease(returns[candidates == candidates[-1]], record.episode_count, config)
    # Exploration can become more costly by itself, so the latest greedy episode must be below its median too.
    greedy = returns[~record.is_evaluation & (candidates != EXPLORING)][-config.history_length :]
    if len(greedy) > 1 and greedy[-1] >= np.median(greedy[:-1]):
        return False
    return detect_decrease(returns[~record.is_evaluation], record.episode_count, config)


def detect_decrease(returns: np.ndarray, episode_count: int, config: ChangeDetectionConfig) -> bool:
    """Pettitt's test: a Mann-Whitney test of the latest m `returns` against those before, at the m that differs most.

    The variance is multiplied by (1 + ρ) / (1 - ρ), for the lag-1 autocorrelation ρ within the two segments.
    """
    recent = returns[-config.history_length :]
    count = len(recent)
    windows = np.arange(config.min_window, min(config.max_window, count // 2) + 1)
    if not len(windows) or not np.ptp(recent):
        return False
    ordered = np.sort(recent)
    ranks = (ordered.searchsorted(recent, "left") + ordered.searchsorted(recent, "right") - count) / 2  # centered
    z_scores = -ranks[::-1].cumsum()[windows - 1] / np.sqrt(windows * (count - windows) / (count - 1) * ranks.var())
    threshold = math.sqrt(2 * math.log(config.tests_per_episode * episode_count))
    if z_scores.max() <= threshold:
        return False
    autocorrelation = _estimate_autocorrelation(np.split(recent, [count - windows[z_scores.argmax()]]))
    return bool(z_scores.max() ** 2 * (1 - autocorrelation) > threshold**2 * (1 + autocorrelation))


def _estimate_autocorrelation(segments: list[np.ndarray]) -> float:
    """Returns it at lag 1, about each segment's own mean, with Kendall's correction for the bias that this causes."""
    centered = [segment - segment.mean() for segment in segments]
    squares = sum(each @ each for each in centered)
    if not squares:
        return 0.0
    estimate = sum(each[1:] @ each[:-1] for each in centered) / squares
    return max(0.0, estimate + len(segments) * (1 + 3 * estimate) / sum(map(len, segments)))
