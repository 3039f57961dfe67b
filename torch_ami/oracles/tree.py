"""A small decision tree as a selector's model."""

from typing import ClassVar

import torch
from torch import Tensor

from torch_ami.core.spec import Spec
from torch_ami.core.state import Saved


class Tree(Saved):
    """Each leaf is a box: `lows` < x <= `highs`, both (leaves, D + 1), with the step as the last column.

    `values` (leaves, K) are the policies' mean values there, less that of the best in each state.
    """

    saved: ClassVar = {"lows": "lows", "highs": "highs", "values": "values", "has_fallbacks": "has_fallbacks"}

    def __init__(self, spec: Spec) -> None:
        self.lows = torch.full((1, spec.columns + 1), -torch.inf, dtype=torch.float64)
        self.highs = -self.lows
        self.values = torch.zeros(1, spec.policies, dtype=torch.float64)
        self.has_fallbacks = False  # whether policies may be barred or abstain, so that their order matters
        self.steps = torch.arange(spec.horizon, dtype=torch.float64)
        self.to(spec.device)

    def predict(self, observations: Tensor, step: int) -> Tensor:
        points = torch.cat([observations.double(), self.steps[step].expand(observations.shape[0], 1)], 1)[:, None]
        is_inside = ((points > self.lows) & (points <= self.highs)).all(2)
        return self.values.index_select(0, is_inside.float().argmax(1))
