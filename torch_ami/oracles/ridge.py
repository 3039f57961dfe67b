"""Bayesian linear regression whose penalty follows from the data."""

import torch
from torch import Tensor

# For features with a variance of about 1. Any lower would fit the data seen a little better, and run wild beyond it.
_PENALTIES = torch.logspace(-2, 2, 5, dtype=torch.float64)
_GRAIN = 2**-12
_TINY = 1e-300


def ridge(moments: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For each of G problems: its weights (G, F), and a square root (G, F, F) of their covariance.

    The penalty is that under which the targets are likeliest, with the noise unknown.

    Args:
        moments: (G, F + 1, F + 1) the sum of z zᵀ over the examples, where z is the features and then the target.
        sizes: (G, 1) how many examples.
    """
    eigenvalues, directions = torch.linalg.eigh(moments[:, :-1, :-1])
    projections = (directions.mT @ moments[:, :-1, -1:]).mT  # (G, 1, F)
    penalties = _PENALTIES.to(moments.device)[:, None]
    precisions = eigenvalues.clamp(min=0)[:, None] + penalties  # (G, penalties, F)
    squares = moments[:, -1:, -1].clamp(min=0)
    residuals = (squares - (projections.square() / precisions).sum(2)).maximum(1e-12 * squares) + _TINY
    surprises = sizes * residuals.log() + (precisions / penalties).log().sum(2)
    best = torch.where(sizes > 1, surprises.argmin(1, keepdim=True), len(penalties) - 1)
    precision = precisions.take_along_dim(best[..., None], 1)
    # A few examples can be fitted by luck, so at first the noise is taken to be as large as anyone's targets.
    noise = (residuals.gather(1, best) + squares.sum() / sizes.sum() / (sizes + 1)) / (sizes + 1)
    return (directions * (projections / precision)).sum(2), directions * (noise[..., None] / precision).sqrt()


def related_fits(
    features: Tensor, targets: Tensor, groups: Tensor, hints: Tensor, trust: Tensor
) -> tuple[Tensor, Tensor]:
    """As `ridge` gives them, for G groups whose weights are alike: those of all + a multiple of its hint + its own.

    The covariance is that of a group's own part, since only differences between groups matter.

    Args:
        features: (S, F) float64, of which the first is 1.
        targets, groups: (S,).
        hints: (G, F) weights that may be like the groups' differences.
        trust: (S,) each example's weight.
    """
    count, size = hints.shape
    spread, centre = torch.std_mean(features, 0, correction=0)
    standardise = torch.eye(size, dtype=features.dtype, device=features.device)
    standardise[0, 1:] = -centre[1:]
    standardise[:, 1:] /= spread[1:].square().mean().sqrt().clamp(min=1e-6)
    unit, level = torch.std_mean(targets, correction=0)
    data = (
        torch.cat([features, in_units(targets - level, unit * (unit > 1e-12 * level.abs()))[:, None]], 1)
        * trust.sqrt()[:, None]
    )
    moments = torch.stack([own.T @ own for own in (data[groups == group] for group in range(count))])
    sizes = groups.bincount(minlength=count)[:, None]

    def regress(columns: Tensor, offsets: Tensor) -> Tensor:
        """The moments of features @ `columns` (G, F, C), and of the targets less features @ `offsets` (G, F)."""
        change = torch.nn.functional.pad(torch.cat([columns, -offsets[..., None]], 2), (0, 0, 0, 1))
        change[:, -1, -1] = 1.0
        return change.mT @ moments @ change

    hints = hints - hints.mean(0)
    hint_squares = (hints[:, None] @ moments[:, :-1, :-1] @ hints[..., None]).sum() / len(targets)
    hints = in_units(hints, hint_squares.sqrt())
    own_columns = standardise.expand(count, -1, -1)
    common_columns = torch.cat([own_columns, hints[..., None]], 2)
    pooled = regress(common_columns, torch.zeros_like(hints)).sum(0, keepdim=True)
    common = common_columns @ ridge(pooled, sizes.sum(0, keepdim=True))[0][0]
    own, roots = ridge(regress(own_columns, common), sizes)
    weights = unit * (common + own @ standardise.T)
    weights[:, 0] += level
    return weights, unit * standardise @ roots


def in_units(values: Tensor, unit: Tensor) -> Tensor:
    """Rounded, so that the rewards' scale and offset do not show even in the last digits, which training amplifies."""
    return torch.where(unit > 0, values / unit / _GRAIN, 0.0).round() * _GRAIN
