"""The policy protocol with explicit state, and the types that it uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from torch_ami.core.spaces import Batch

type Arguments = tuple[Any, ...]  # of one call: the observation, then the action masks if the policy takes them
type Handover = tuple[Any, Any]  # the arguments of `take_over`: the observation and the last action

MAX_HISTORY_LENGTH = 4096  # calls stored for replay. The bound is needed because a live episode may never end
UNRESETTABLE_STATE_MESSAGE = (
    "it keeps state in an iterator or a compiled object and has no reset(), so episodes would affect each other. "
    "Pass an instance of a class with `def reset(self):`, which restores the initial state, and "
    "`def __call__(self, observation):`, which returns the action."
)


@dataclass(frozen=True)
class batched:
    """Declares that `function` maps a batch of observations to a batch of actions. Works as a decorator."""

    function: Callable[[Any], Any]

    def __call__(self, observations: Any, **hints: Any) -> Any:
        return self.function(observations, **hints)


class Usage(NamedTuple):
    """How a policy is run.

    Attributes:
        is_live: True in `Online`, `act` and `predict`, where the user's object holds the running state and the user
            may modify it between steps. False in a simulation, which leaves the object unchanged.
        episode_count: the number of episodes that run concurrently, or 0 for observations from no episode.
    """

    is_live: bool
    episode_count: int

    @property
    def is_plain_loop(self) -> bool:
        """Whether one live episode makes all the calls, as a loop of the user's own would."""
        return self.is_live and self.episode_count == 1


class ActionRequest(NamedTuple):
    """The input of one policy at one step, for M of the N concurrent episodes."""

    episodes: np.ndarray  # (M,) indexes
    observations: Batch  # (N, ...)
    needs_reset: np.ndarray  # (N,) True where the policy did not act at the previous step
    masks: np.ndarray | None  # (M, ...) if the policy takes action masks
    infos: list[Any] | None  # M dicts if the policy takes `info`
    get_last_action: Callable[[int], np.ndarray | None]  # episode index -> (1, ...), or None at its first step


class StatefulPolicy[State](Protocol):
    """A policy whose state is explicit, one for each episode. A state must not be used after it is passed in."""

    def get_initial_state(self, usage: Usage) -> State:
        """Returns a new state, which must be passed to `reset_state` before the first action."""

    def reset_state(self, state: State, arguments: Arguments, handover: Handover | None) -> State:
        """Resets the policy, then calls its `take_over` with `handover`, if any. `arguments` are the next call's."""

    def select_action(self, state: State, arguments: Arguments) -> tuple[Any, State]:
        """Returns the action and the next state."""
