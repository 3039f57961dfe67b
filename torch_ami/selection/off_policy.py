"""Decisions from logs: validation of a model-based estimator, and its confidence intervals."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from torch_ami.core.stats import standard_error
from torch_ami.selection.config import SelectionConfig
from torch_ami.selection.estimation import Estimates


@dataclass(frozen=True)
class OffPolicyConfig:
    """The hyperparameters of off-policy evaluation.

    Attributes:
        model_count: dynamics models, each of which is trained without one fold of the episodes.
        rollout_steps: simulated steps for each policy, over all models.
        max_rollout_length: steps. A longer episode's return is extrapolated from a rollout of this length.
        validation_z: standard errors of a validation error that are attributed to sampling.
        max_relative_error: the largest validation error beyond that, as a fraction of the range of the mean returns.
        range_margin: fraction of the logged range of an observation or action by which a rollout may leave it.
        max_outside_rate: fraction of a policy's simulated steps beyond that margin, in excess of the logged policies'.
        hidden_state_ratio: squared one-step error with the previous step as a regressor, over that without, below
            which the observation is taken to hide part of the state.
    """

    selection: SelectionConfig = SelectionConfig()  # noqa: RUF009 (frozen)
    model_count: int = 4
    rollout_steps: int = 64_000
    max_rollout_length: int = 1000
    validation_z: float = 3.0
    max_relative_error: float = 0.25
    range_margin: float = 0.05
    max_outside_rate: float = 0.05
    hidden_state_ratio: float = 0.95


class Estimate(NamedTuple):
    mean: float
    standard_error: float
    bias: float  # a bound on the model's systematic error
    half_width: float  # of a 95% confidence interval, with `bias` added

    def is_positive(self, z_score: float) -> bool:
        return self.mean > z_score * self.standard_error + self.bias


def estimate_simulated_mean(samples: np.ndarray, bias: float) -> Estimate:
    """Returns the mean of `samples` (models, rollouts), with the Monte Carlo and the delete-a-group jackknife error."""
    model_count, rollout_count = samples.shape
    rollout_variance = samples.var(1, ddof=1).mean() / rollout_count  # of one model's mean
    model_variance = max(0.0, samples.mean(1).var(ddof=1) - rollout_variance)
    parts = np.array([rollout_variance / model_count, model_variance * (model_count - 1) ** 2 / model_count])
    quantiles = stdtrit([samples.size - model_count, model_count - 1], 0.975)
    return Estimate(float(samples.mean()), math.sqrt(parts.sum()), bias, math.sqrt(parts @ quantiles**2) + bias)


def compute_validation_errors(
    logged: Estimates, simulated: Mapping[int, np.ndarray], config: OffPolicyConfig
) -> dict[int, float]:
    """Returns, for each policy, how far its simulated mean is from its logged one beyond sampling error."""
    errors = {}
    for policy, samples in simulated.items():
        if len(samples) > 1:
            error = math.hypot(logged.compute_standard_error(policy), standard_error(samples))
            errors[policy] = max(0.0, abs(samples.mean() - logged.means[policy]) - config.validation_z * error)
    return errors


def is_model_valid(errors: Mapping[int, float], means: list[float], config: OffPolicyConfig) -> bool:
    """Whether the validation `errors` are small beside the differences among the `means` that are to be compared."""
    return bool(max(errors.values()) <= config.max_relative_error * np.ptp(means))


def select_logged_baseline(logged: Estimates, policies: Iterable[int], config: OffPolicyConfig) -> int:
    """Returns the policy with the highest lower confidence bound, since the logs may hold few episodes of some."""
    z_score = config.selection.selection_z
    bounds = {k: logged.means[k] - z_score * logged.compute_standard_error(k) for k in policies if k in logged.means}
    return next(policy for policy, bound in bounds.items() if bound >= max(bounds.values()) - logged.tolerance)


def select_simulated_baseline(
    logged: Estimates, simulated: Mapping[int, float], logged_best: int, config: OffPolicyConfig
) -> int:
    """Returns the best policy by a valid model, among those that the logged returns cannot separate from the best."""
    if logged_best not in simulated:
        return logged_best
    contenders = [k for k in simulated if not logged.is_better(logged_best, k, config.selection.elimination_z)]
    return max(contenders, key=simulated.__getitem__)
