"""A value for every step, state and policy of a small discrete problem."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from torch_ami.core.spec import Spec
from torch_ami.core.state import Saved


class StateValues(Saved):
    """`values` (H, states, K). A state's number has the row's first column as its lowest digit."""

    saved: ClassVar = {"values": "values"}

    def __init__(self, spec: Spec) -> None:
        self.last = torch.tensor(spec.categories) - 1
        self.digits = torch.tensor((1, *spec.categories[:-1])).cumprod(0)
        self.values = torch.zeros(spec.horizon, math.prod(spec.categories), spec.policies, dtype=torch.float64)
        self.to(spec.device)

    def states(self, rows: Tensor) -> Tensor:
        """(N, D) -> (N,)."""
        return (rows.long().clamp(min=0).minimum(self.last) * self.digits).sum(1)

    def predict(self, observations: Tensor, step: int) -> Tensor:
        return self.values[step].index_select(0, self.states(observations))
