"""Conservative exploration: what a live system may lose by learning."""

import math
from typing import ClassVar

import numpy as np
from scipy.special import stdtrit

from torch_ami.core.state import Saved
from torch_ami.core.stats import margin

_CONFIDENCE = 0.95  # of the one-sided bounds on the trusted policy's mean return


def exceeds_regret_budget(regrets: np.ndarray, episode_count: int, regret_scale: float) -> bool:
    """Whether sum(regrets) > regret_scale × √episode_count × the root mean square of `regrets`."""
    typical_regret = math.sqrt(np.square(regrets).mean()) if len(regrets) else 0.0
    return bool(regrets.sum() > regret_scale * math.sqrt(episode_count) * typical_regret)


def has_upward_trend(returns: np.ndarray) -> bool:
    """A one-sided t-test of the least-squares slope of `returns` (N,) over time."""
    if len(returns) < 3 or not np.ptp(returns):
        return False
    correlation, degrees_of_freedom = np.corrcoef(np.arange(len(returns)), returns)[0, 1], len(returns) - 2
    quantile = stdtrit(degrees_of_freedom, _CONFIDENCE)
    return bool(correlation > quantile / math.sqrt(degrees_of_freedom + quantile**2))


class LossBudget(Saved):
    """The constraint of conservative bandits: after n episodes, the loss is at most n × `afford` × |μ|.

    μ is the trusted policy's mean return. Methods take `trusted_returns`, its returns since the last change.

    Attributes:
        reference: a lower confidence bound on μ, from a period in which no other policy acted.
        shortfall: of the trusted policy from `reference`. It may be damage that the others did, so it counts as a loss.
        carried_balance: from before the last change.
        envelope: (H,) the trusted policy's lowest cumulative reward after each step.
    """

    saved: ClassVar = {
        name: name
        for name in (
            "episode_count",
            "consecutive_count",
            "reference",
            "shortfall",
            "carried_balance",
            "lowest_return",
            "trusted_count",
            "other_count",
            "other_total",
            "envelope",
        )
    }

    def __init__(self, afford: float, horizon: int) -> None:
        self.afford = afford
        self.horizon = horizon
        self.episode_count = 0
        self.consecutive_count = 0  # of the latest episodes, which were all the trusted policy's
        self.reference = -math.inf
        self.shortfall = self.carried_balance = 0.0
        self.lowest_return = math.inf
        self._begin_period()

    def _begin_period(self) -> None:
        self.trusted_count = self.other_count = 0
        self.other_total = 0.0
        self.envelope: list[float] = []

    def restart(self, trusted_returns: np.ndarray) -> None:
        """After a change of the system, μ is estimated anew. The balance carries over."""
        if len(trusted_returns) > 1:
            self.carried_balance = self._compute_balance(trusted_returns)
        self._begin_period()

    def add_trusted_episode(self, rewards: np.ndarray, trusted_returns: np.ndarray) -> None:
        """`rewards` is (T,), and `trusted_returns` ends with their sum."""
        cumulative = np.pad(rewards.cumsum(), (0, self.horizon - len(rewards)), "edge")
        self.envelope = np.minimum(cumulative, self.envelope or math.inf).tolist()
        self.lowest_return = min(self.lowest_return, float(cumulative[-1]))
        self.shortfall = max(0.0, self.shortfall + self.reference - float(cumulative[-1]))
        self.trusted_count += 1
        self.episode_count += 1
        self.consecutive_count += 1
        # After it has acted alone for half of the run, its recent level is taken to be its own. The first half of
        # those episodes is a washout period, which lasts for as long as its returns are rising.
        sample = trusted_returns[-max(1, self.consecutive_count // 2) :]
        if 2 * self.consecutive_count >= self.episode_count and len(sample) > 1:
            reference = float(sample.mean()) - margin(sample, _CONFIDENCE)
            if reference < self.reference and has_upward_trend(sample):
                return
            self.shortfall = max(0.0, self.shortfall - self.consecutive_count * max(0.0, self.reference - reference))
            self.reference = reference

    def add_other_episode(self, episode_return: float) -> None:
        self.other_count += 1
        self.other_total += episode_return
        self.lowest_return = min(self.lowest_return, episode_return)
        self.episode_count += 1
        self.consecutive_count = 0

    def complete_return(self, cumulative_reward: float, step_count: int) -> float:
        """Returns the return of an abandoned episode, had the trusted policy taken its remaining steps."""
        return cumulative_reward + self.envelope[-1] - self.envelope[step_count - 1]

    def allows_exploration(self, trusted_returns: np.ndarray) -> bool:
        """Whether the balance covers an episode that loses |μ| more than the worst so far."""
        if len(trusted_returns) < 2:
            return False
        mean = float(trusted_returns.mean())
        reserve = abs(mean) + mean - self.lowest_return
        return self._compute_balance(trusted_returns) - self.shortfall > reserve

    def compute_fallback_thresholds(self, trusted_returns: np.ndarray) -> np.ndarray:
        """Returns (H,) cumulative rewards below which the trusted policy takes over."""
        return np.array(self.envelope) - abs(trusted_returns.mean()) / 2  # the reserve's other half is for recovery

    def _compute_balance(self, trusted_returns: np.ndarray) -> float:
        mean, half_width = float(trusted_returns.mean()), margin(trusted_returns, _CONFIDENCE)
        lower, upper = mean - half_width, max(mean + half_width, self.reference)
        magnitude = max(0.0, lower, -upper)  # the smallest |μ| in that interval
        loss = self.other_count * upper - self.other_total
        return self.carried_balance + self.afford * magnitude * (self.trusted_count + self.other_count) - loss
