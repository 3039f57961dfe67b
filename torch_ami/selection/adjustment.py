"""Regression adjustment: removes the effect of the initial state from returns."""

import numpy as np
from scipy.special import fdtrc

from torch_ami.selection.config import EstimationConfig
from torch_ami.selection.groups import RELATIVE_TOLERANCE, center_by_group, compute_moderated_variances

_RIDGE_PENALTIES = np.logspace(-5, 3, 9)  # per episode, on standardized features. Cross-validation picks one


def adjust_returns(
    returns: np.ndarray,
    groups: np.ndarray,
    blocks: np.ndarray,
    initial_features: np.ndarray,
    final_features: np.ndarray | None,
    config: EstimationConfig,
) -> np.ndarray:
    """Returns (N,) G - s(x_initial), where s is a cross-fitted ridge regression of G on quadratic features.

    The regression is fitted within groups, so it cannot absorb differences between policies. Episodes of one block
    share a fold, so the difference of two returns from the same initial state is unchanged.

    Args:
        returns: (N,) G.
        groups: (N,) the policy of each episode.
        blocks: (N,) as in `Estimates`.
        initial_features: (N, F), with NaN where the observation is unknown.
        final_features: (N, F) on a continuing system, where the next episode inherits the final state. Otherwise None.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    folds = np.unique(blocks, return_inverse=True)[1] % config.fold_count
    features = np.concatenate([initial_features, *([] if final_features is None else [final_features])])
    basis = _expand_features(features, config.quadratic_component_count)
    basis -= basis[: len(returns)].mean(0) if len(returns) else 0.0
    variances = compute_moderated_variances(returns, groups, config.prior_degrees_of_freedom)
    if not basis.size or not folds.any() or not variances.any():
        return returns
    initial_basis, final_basis = np.split(basis, [len(returns)])
    coefficients = _cross_fit_ridge(initial_basis, returns, groups, folds, 1 / variances[groups])
    initial_scores = (initial_basis * coefficients).sum(1)
    if final_features is None:
        return returns - initial_scores
    final_scores = (final_basis * coefficients).sum(1)
    return returns - initial_scores + _estimate_carry_over(initial_scores, final_scores, groups, config)


def _expand_features(features: np.ndarray, component_count: int) -> np.ndarray:
    """(N, F) -> (N, P): the standardized columns that vary, and the products of their leading principal components."""
    known = features[~np.isnan(features).any(1)]
    if len(known) < 2:
        return features[:, :0]
    mean, std = known.mean(0), known.std(0)
    varies = std > RELATIVE_TOLERANCE * np.abs(mean)
    standardized = (features[:, varies] - mean[varies]) / std[varies]
    filled = np.nan_to_num(standardized)
    components = standardized @ np.linalg.eigh(filled.T @ filled)[1][:, -component_count:]
    first, second = np.triu_indices(components.shape[1])
    products = components[:, first] * components[:, second]
    return np.nan_to_num(np.hstack([standardized, products - np.nanmean(products, 0)]))


def _cross_fit_ridge(
    basis: np.ndarray, returns: np.ndarray, groups: np.ndarray, folds: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """(N, P) for each episode, the coefficients of a weighted ridge regression on the other folds."""
    scales = np.sqrt(weights / weights.mean())
    inputs, targets = center_by_group(basis, groups) * scales[:, None], center_by_group(returns, groups) * scales
    held_out = [(inputs[folds == fold], targets[folds == fold]) for fold in range(folds.max() + 1)]
    grams = np.stack([x.T @ x for x, _ in held_out])  # (folds, P, P)
    moments = np.stack([x.T @ y for x, y in held_out])[..., None]  # (folds, P, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(grams.sum(0) - grams)
    projected = eigenvectors.mT @ (moments.sum(0) - moments)
    coefficients = eigenvectors @ (projected / (eigenvalues[..., None] + len(returns) * _RIDGE_PENALTIES))
    # The held-out squared error of each penalty, less that of predicting 0.
    excess_errors = (coefficients * (grams @ coefficients - 2 * moments)).sum((0, 1))
    return coefficients[folds, :, excess_errors.argmin()] * (excess_errors.min() < 0)


def _estimate_carry_over(
    initial_scores: np.ndarray, final_scores: np.ndarray, groups: np.ndarray, config: EstimationConfig
) -> np.ndarray:
    """Returns (N,) the effect of each episode on later returns: u / (1 - ρ), in s(x_final) = ρ s(x_initial) + u.

    It is 0 unless the policies differ in u, since an exogenous state would add only noise.
    """
    centered = center_by_group(initial_scores, groups)
    if not centered.any():
        return np.zeros(len(groups))
    persistence = np.clip(centered @ final_scores / (centered @ centered), 0, 1 - 1 / len(groups))
    innovations = final_scores - persistence * initial_scores
    return innovations / (1 - persistence) * (compute_anova_p_value(innovations, groups) < config.diagnostic_level)


def compute_anova_p_value(values: np.ndarray, groups: np.ndarray) -> float:
    """Returns the p-value of a one-way analysis of variance of `values` (N,), or 1 if it has no degrees of freedom."""
    groups = np.unique(groups, return_inverse=True)[1]
    between_df, within_df = groups.max(initial=0), len(values) - groups.max(initial=0) - 1
    if between_df < 1 or within_df < 1 or np.ptp(values) <= RELATIVE_TOLERANCE * np.abs(values).max():
        return 1.0
    total = len(values) * values.var()
    within = max(np.square(center_by_group(values, groups)).sum(), RELATIVE_TOLERANCE * total)
    return float(fdtrc(between_df, within_df, max(0.0, total - within) / between_df / (within / within_df)))
