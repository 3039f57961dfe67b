"""The on-policy estimate of each base policy's mean return, from the parts of the logs in which it acted."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ami.core.spec import Spec
from torch_ami.logs.records import Records
from torch_ami.offline.actors import Attribution
from torch_ami.selection.adjustment import adjust_returns, compute_anova_p_value
from torch_ami.selection.config import EstimationConfig
from torch_ami.selection.estimation import Estimates
from torch_ami.selection.features import extract_features
from torch_ami.selection.tail_risk import TailRisk

_MIN_WHOLE_SHARE = 0.9  # of a policy's steps, for using whole episodes alone: those cut off are often the long ones


class Samples(NamedTuple):
    """N samples of one policy's return."""

    returns: Tensor
    first_steps: Tensor  # (N,) indexes into the logged steps
    last_steps: Tensor


class LoggedReturns(NamedTuple):
    estimates: Estimates  # by base policy. Number K stands for the episodes that none of them is seen to generate
    is_from_episodes: bool  # whether its samples are whole episodes. If not, they are extrapolated from segments
    is_comparable: bool  # whether the policies' samples have one distribution of initial observations


def estimate_logged_returns(
    records: Records, is_cut: Tensor, attribution: Attribution, acted: Tensor, spec: Spec, config: EstimationConfig
) -> LoggedReturns:
    """`acted` (B, K) says who generated each block. `is_cut` (E,) marks stretches that only the horizon began."""
    masks = torch.cat([acted, ~acted.any(1, keepdim=True)], 1)  # (B, K + 1)
    samples = _find_episodes(records, is_cut, attribution.blocks, masks, spec.horizon)
    is_from_episodes = samples is not None
    samples = samples or {
        k: _extrapolate_blocks(records, attribution.blocks, own, spec.horizon)
        for k, own in enumerate(_resolve_ties(masks).T)
        if own.any()
    }
    present = list(samples)
    policies = np.repeat(present, [len(own.returns) for own in samples.values()])
    returns, first_steps, last_steps = (torch.cat(parts) for parts in zip(*samples.values(), strict=True))

    stretches = records.owners[last_steps]
    is_stretch_end = last_steps == (records.starts + records.lengths - 1)[stretches]
    following = records.rows[(last_steps + 1) % len(records.rows)].to(records.last)
    initial, final = (
        extract_features(rows.numpy(), spec.categories, config)
        for rows in (records.rows[first_steps], records.last[stretches].where(is_stretch_end[:, None], following))
    )
    continues = is_cut[records.owners[first_steps]] | (first_steps != records.starts[records.owners[first_steps]])
    is_continuing = float(continues.float().mean()) > config.min_continuation_rate
    blocks = first_steps.unique(return_inverse=True)[1].numpy() // config.block_size
    adjusted = adjust_returns(returns.numpy(), policies, blocks, initial, final if is_continuing else None, config)
    tail_risk = TailRisk.estimate(adjusted, policies, config.outlier_fence)

    is_base = policies < spec.policies
    p_values = [compute_anova_p_value(column[is_base], policies[is_base]) for column in initial.T]
    # Where an episode starts in the state that the last one left, a difference is the policies' own effect.
    is_comparable = is_continuing or min(p_values) * len(p_values) >= config.diagnostic_level
    return LoggedReturns(Estimates(adjusted, policies, blocks, tail_risk, config), is_from_episodes, is_comparable)


def _resolve_ties(acted: Tensor) -> Tensor:
    """Gives each row of `acted` (N, K) to one of its policies, in proportion to the rows that they have alone.

    A policy that agrees with the acting one only from easy initial states would otherwise get just those.
    """
    weights = acted * acted[acted.sum(1) == 1].sum(0).double()
    totals = weights.cumsum(1)
    draws = torch.rand(len(acted), 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * totals[:, -1:]
    return torch.where(totals[:, -1:] > 0, (totals - weights <= draws) & (draws < totals), acted)


def _find_episodes(
    records: Records, is_cut: Tensor, blocks: Tensor, acted: Tensor, horizon: int
) -> dict[int, Samples] | None:
    """Returns each policy's whole episodes, or None if those are not most of the steps of each base policy.

    Args:
        blocks: (S,) the block of each step.
        acted: (B, K + 1) who generated each block.
    """
    block_lengths = blocks.bincount()
    stretches = records.owners[block_lengths.cumsum(0) - 1]
    step_counts = torch.zeros(len(records.lengths), acted.shape[1], dtype=torch.int64)
    step_counts.index_add_(0, stretches, acted * block_lengths[:, None])
    is_alone = step_counts == records.lengths[:, None]
    # A block that also fits another policy says nothing about it, if one policy explains the whole stretch.
    step_counts *= _resolve_ties(is_alone) | ~is_alone.any(1, keepdim=True)
    is_whole = (records.firsts == 0) & ((records.terminated & ~is_cut) | (records.lengths == horizon))
    own = is_whole[:, None] & (step_counts == records.lengths[:, None])
    if ((step_counts * own).sum(0) < _MIN_WHOLE_SHARE * step_counts.sum(0))[:-1].any():
        return None
    columns = (records.totals(records.rewards), records.starts, records.starts + records.lengths - 1)
    return {k: Samples(*(column[mask] for column in columns)) for k, mask in enumerate(own.T) if mask.any()} or None


def _extrapolate_blocks(records: Records, blocks: Tensor, acted: Tensor, horizon: int) -> Samples:
    """Returns a sample for each block in the mask `acted` (B,), if its reward and termination rates were to persist."""
    lengths = blocks.bincount()
    last_steps, lengths, totals = (
        part[acted] for part in (lengths.cumsum(0) - 1, lengths, blocks.bincount(records.rewards))
    )
    is_terminal = torch.isin(last_steps, (records.starts + records.lengths - 1)[records.terminated])
    hazard = int(is_terminal.sum()) / int(lengths.sum())
    expected_length = (
        -math.expm1(horizon * math.log1p(-hazard)) / hazard if 0 < hazard < 1 else (1 if hazard else horizon)
    )
    # The linearization of a ratio estimator: its mean is the reward per step, and short blocks get less weight.
    rate = totals.sum() / lengths.sum()
    rates = rate + (totals - rate * lengths) / lengths.double().mean()
    return Samples(rates * expected_length, last_steps - lengths + 1, last_steps)
