"""Stateful policies whose episode state is a separate object."""

from functools import cached_property
from typing import Any

import gymnasium as gym

from torch_ami.core.reach import Reach, deep_copy
from torch_ami.policies.adapters.base import Arguments, Handover, Usage
from torch_ami.policies.adapters.clock import CHECKED_CALL_COUNT, check_clock_independence
from torch_ami.policies.adapters.detection import MAX_MONITORED_SIZE
from torch_ami.policies.adapters.target import build_function, build_reach, get_owner, reset_object
from torch_ami.policies.sb3 import SB3Policy


class PolicyCopy:
    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.function = build_function(policy)

    @cached_property
    def reach(self) -> Reach:
        reach = build_reach(self.policy)
        reach.forget_large((), MAX_MONITORED_SIZE)
        return reach


class CopiedPolicy:
    """Each episode runs a deep copy of an object with `reset()`. It is for simulations, where settings are constant."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self._call_count = 0

    def get_initial_state(self, usage: Usage) -> PolicyCopy:
        # With one episode, an environment that the policy holds may be the one that is being stepped.
        return PolicyCopy(deep_copy(self.policy, kept=(gym.Env,) if usage.episode_count == 1 else ()))

    def reset_state(self, state: PolicyCopy, arguments: Arguments, handover: Handover | None) -> PolicyCopy:
        owner = get_owner(state.policy)
        reset_object(owner)
        if handover is not None:
            owner.take_over(*handover)
        return state

    def select_action(self, state: PolicyCopy, arguments: Arguments) -> tuple[Any, PolicyCopy]:
        self._call_count += 1
        if self._call_count <= CHECKED_CALL_COUNT:
            check_clock_independence(state.function, arguments, state.reach)
        return state.function(*arguments), state


class RecurrentPolicy:
    """A recurrent Stable-Baselines3 model, whose `predict` already takes and returns its hidden state."""

    def __init__(self, policy: SB3Policy) -> None:
        self.policy = policy

    def get_initial_state(self, usage: Usage) -> Any:
        return None

    def reset_state(self, state: Any, arguments: Arguments, handover: Handover | None) -> Any:
        return None

    def select_action(self, state: Any, arguments: Arguments) -> tuple[Any, Any]:
        return self.policy.predict(arguments[0], state, *arguments[1:])
