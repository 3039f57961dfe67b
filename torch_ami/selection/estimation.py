"""The estimator of every candidate's mean return, and of the differences between them."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import stdtrit

from torch_ami.selection.config import EstimationConfig
from torch_ami.selection.groups import RELATIVE_TOLERANCE, center_by_group, compute_moderated_variances, sum_by_group
from torch_ami.selection.tail_risk import TailRisk


class Estimates:
    """Generalized least squares for G = μ[candidate] + σ[candidate] (√ρ u[block] + √(1 - ρ) e).

    Where two candidates share all their blocks, their difference is the mean paired difference. Where they share none,
    it is the difference of their means. Standard errors are cluster-robust by block, and shrunk towards the model's.
    If no candidate has two episodes, they cannot be estimated and are 0.

    Args:
        returns: (N,) G.
        candidates: (N,) the candidate of each episode.
        blocks: (N,) equal for episodes with the same initial state, or if there are none such, that are close in time.

    Attributes:
        means, counts: by candidate, for those with an episode.
    """

    def __init__(
        self,
        returns: np.ndarray,
        candidates: np.ndarray,
        blocks: np.ndarray,
        tail_risk: TailRisk,
        config: EstimationConfig,
    ) -> None:
        labels, groups, counts = np.unique(candidates, return_inverse=True, return_counts=True)
        self.returns, self.candidates, self.blocks = returns, candidates, blocks
        self.tail_risk = tail_risk
        self.counts: dict[int, int] = dict(zip(labels.tolist(), counts.tolist(), strict=True))
        self.means: dict[int, float] = {}
        self.tolerance = RELATIVE_TOLERANCE * float(np.abs(returns).max(initial=0.0))
        self._indexes = {label: index for index, label in enumerate(self.counts)}
        self.config = config
        if len(returns):
            self._fit(groups, np.unique(blocks, return_inverse=True)[1])

    def _fit(self, groups: np.ndarray, blocks: np.ndarray) -> None:
        self._stds = np.sqrt(compute_moderated_variances(self.returns, groups, self.config.prior_degrees_of_freedom))
        is_noisy = self._stds.any()
        scales = (self._stds if is_noisy else np.ones_like(self._stds))[groups]
        residuals = center_by_group(self.returns, groups) * is_noisy
        correlation = estimate_block_correlation(residuals / scales, blocks)

        design = np.eye(len(self._stds))[groups] / scales[:, None]  # (N, A), on standardized returns
        block_totals = sum_by_group(design, blocks)
        shrinkage = correlation / (1 - correlation + correlation * np.bincount(blocks))
        weighted_design = (design - (shrinkage[:, None] * block_totals)[blocks]) / (1 - correlation)
        covariance = np.linalg.inv(design.T @ weighted_design)
        influence = weighted_design @ covariance / scales[:, None]  # (N, A): means = influence.T @ returns

        plain_means = np.bincount(groups, self.returns) / np.bincount(groups)
        self.means = dict(zip(self.counts, (plain_means + influence.T @ residuals).tolist(), strict=True))
        self._block_counts = np.count_nonzero(block_totals, axis=0)
        corrections = np.sqrt(self._block_counts / np.maximum(1, self._block_counts - 1))[groups]
        scores = sum_by_group(influence * (corrections * residuals)[:, None], blocks)
        self._robust_covariance, self._model_covariance = scores.T @ scores, covariance * is_noisy

    def _compute_contrast_error(self, candidates: list[int], contrast: np.ndarray) -> tuple[float, float]:
        """Returns the standard error of contrast @ means[candidates], and its degrees of freedom."""
        indexes = np.array([self._indexes[candidate] for candidate in candidates])
        robust, model = (
            max(0.0, contrast @ covariance[indexes[:, None], indexes] @ contrast)
            for covariance in (self._robust_covariance, self._model_covariance)
        )
        own, prior = int(self._block_counts[indexes].min()) - 1, self.config.prior_degrees_of_freedom
        return math.sqrt((own * robust + prior * model) / (own + prior)), own + prior

    def compute_standard_error(self, candidate: int) -> float:
        return self._compute_contrast_error([candidate], np.ones(1))[0]

    def restrict(self, candidates: Iterable[int], tail_risk: TailRisk) -> Estimates:
        """Returns estimates from these candidates' episodes alone, and so with their own variance and correlation."""
        rows = np.isin(self.candidates, list(candidates))
        return Estimates(self.returns[rows], self.candidates[rows], self.blocks[rows], tail_risk, self.config)

    def get_std(self, candidate: int) -> float:
        """Returns the standard deviation of one of its returns."""
        return float(self._stds[self._indexes[candidate]])

    def count_shared_blocks(self, candidate: int, baseline: int) -> int:
        return len(np.intersect1d(*(self.blocks[self.candidates == each] for each in (candidate, baseline))))

    def compute_difference(self, candidate: int, baseline: int) -> tuple[float, float]:
        """Returns the mean of `candidate` less that of `baseline`, and its standard error. NaN without episodes."""
        if candidate not in self.means or baseline not in self.means:
            return math.nan, math.nan
        error, _ = self._compute_contrast_error([candidate, baseline], np.array([1.0, -1.0]))
        return self.means[candidate] - self.means[baseline], error

    def compute_half_width(self, candidate: int, baseline: int | None = None) -> float:
        """Returns that of the 95% confidence interval of a mean, or of a difference. Infinite for one episode."""
        candidates = [candidate] if baseline is None else [candidate, baseline]
        if min(self.counts.get(each, 0) for each in candidates) < 2:
            return math.inf
        error, degrees_of_freedom = self._compute_contrast_error(candidates, np.array([1.0, -1.0][: len(candidates)]))
        return float(stdtrit(degrees_of_freedom, 0.975)) * error

    def compute_lower_bound(self, candidate: int, baseline: int, z_score: float) -> float:
        """Returns difference - z_score × (standard error + tail-risk margin). NaN without episodes."""
        difference, error = self.compute_difference(candidate, baseline)
        margin = self.tail_risk.compute_margin(self.counts.get(candidate, 0), self.counts.get(baseline, 0))
        return difference - z_score * (error + margin)

    def is_better(self, candidate: int, baseline: int, z_score: float) -> bool:
        return self.compute_lower_bound(candidate, baseline, z_score) > self.tolerance

    def find_best(self, candidates: Iterable[int]) -> int | None:
        """Returns the one with the highest mean, the first on a tie, or None if none has an episode."""
        means = {candidate: self.means[candidate] for candidate in candidates if candidate in self.means}
        threshold = max(means.values(), default=0.0) - self.tolerance
        return next((candidate for candidate, mean in means.items() if mean >= threshold), None)


def estimate_block_correlation(residuals: np.ndarray, blocks: np.ndarray) -> float:
    """Returns the intraclass correlation of standardized `residuals` (N,), shrunk by one uncorrelated pair."""
    totals, squares, sizes = (np.bincount(blocks, weights) for weights in (residuals, residuals**2, None))
    denominator, pair_count = float((sizes - 1) @ squares), int((sizes - 1).sum())
    if not denominator:
        return 0.0
    return max(0.0, float((totals**2 - squares).sum())) / denominator * pair_count / (pair_count + 1)
