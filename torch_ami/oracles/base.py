"""The oracle protocol."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_ami.core.spec import Spec
from torch_ami.core.state import Saved


class Samples(NamedTuple):
    """S regression examples: from `observations[i]` at `steps[i]`, `policies[i]` earned `returns[i]`."""

    observations: Tensor  # (S, D) rows
    steps: Tensor  # (S,) int64
    policies: Tensor  # (S,) int64
    returns: Tensor  # (S,) float64


class Steps(NamedTuple):
    """S single steps: from `observations[i]` at `steps[i]`, stateless policy `policies[i]` earned `rewards[i]`."""

    observations: Tensor  # (S, D) rows
    steps: Tensor  # (S,) int64
    policies: Tensor  # (S,) int64
    rewards: Tensor  # (S,) float64
    next_observations: Tensor  # (S, D)
    ends: Tensor  # (S,) the episode ended there


class Model(Protocol):
    """The part of an oracle that a finished policy needs."""

    def predict(self, observations: Tensor, step: int) -> Tensor:
        """(N, D) rows -> (N, K) values, in the rewards' units. Changes nothing."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data only."""

    def load_state_dict(self, state: dict[str, Any]) -> Any: ...


class Oracle(Model, Protocol):
    """Online regression of V[h, k].

    Optional:
        doubt(observations, step): (N, K) standard deviations of the predictions' errors. AMI then probes where they
            could change the choice.
        exploration: multiplies those probes; default 1. Without `doubt`, AMI's c is K times this.
        remember(steps): is given every `Steps` of a batch, before `update` is given that batch's samples.
        settings(), scalars().
    """

    def setup(self, spec: Spec, generator: torch.Generator) -> None:
        """Starts afresh. All randomness must come from `generator`, which the trainer seeds."""

    def update(self, samples: Samples) -> None:
        """Learns from at least one sample."""


class ModelOracle(Saved):
    """An oracle that keeps what it predicts with apart from what it only learns with."""

    model: Any

    def predict(self, observations: Tensor, step: int) -> Tensor:
        return self.model.predict(observations, step)


def model_of(oracle: Model) -> Model:
    """What a policy must keep of an oracle."""
    return oracle.model if isinstance(oracle, ModelOracle) else oracle


def by_step(function: Callable[[Tensor, int], Tensor], rows: Tensor, steps: Tensor) -> Tensor:
    """A `function` of rows at one step, for rows (S, D) at mixed steps (S,)."""
    order = steps.argsort(stable=True)
    distinct, counts = steps[order].unique_consecutive(return_counts=True)
    groups = zip(rows[order].split(counts.tolist()), distinct.tolist(), strict=True)
    results = torch.cat([function(own, step) for own, step in groups])
    return torch.empty_like(results).index_copy_(0, order, results)


def predict_all(model: Model, observations: Tensor, steps: Tensor) -> Tensor:
    """`predict` at mixed steps: (S, K) float64."""
    return by_step(model.predict, observations, steps).double()
