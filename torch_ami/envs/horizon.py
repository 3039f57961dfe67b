"""The number of outer steps after which a wrapped Gymnasium environment reaches its time limit.

A wrapper outside a `TimeLimit` may take several inner steps for each of its own. The ratio is measured on a copy of the
wrapper around a stub, so that the environment takes no step outside the budget and no action that no policy chose.
"""

import copy
import dis
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np

from torch_ami.core.process import same_noise_afterwards
from torch_ami.envs.wrappers import iterate_wrappers

_MAX_PROBE_STEPS = 1000  # outer steps in a probe, and inner steps in one of those


def compute_horizon(env: gym.Env) -> int | None:
    """Returns the most steps that `env` can take before a time limit truncates it, or None if it has no limit."""
    wrappers = list(iterate_wrappers(env))
    horizon = None
    if env.unwrapped.spec and not any(isinstance(wrapper, gym.wrappers.TimeLimit) for wrapper in wrappers):
        horizon = env.unwrapped.spec.max_episode_steps
    for wrapper in reversed(wrappers):
        if horizon is not None and not all(map(_forwards_one_step, type(wrapper).__mro__)):
            horizon = _convert_limit(wrapper, horizon)
        if isinstance(wrapper, gym.wrappers.TimeLimit):
            horizon = min(wrapper._max_episode_steps, horizon or wrapper._max_episode_steps)
    return horizon


def has_reached_time_limit(env: gym.Env) -> bool:
    limits = (wrapper for wrapper in iterate_wrappers(env) if isinstance(wrapper, gym.wrappers.TimeLimit))
    return any((limit._elapsed_steps or 0) >= limit._max_episode_steps for limit in limits)


def _forwards_one_step(wrapper_class: type) -> bool:
    """Whether the class's own methods use `step` only in `step`, as one call outside any loop.

    Such a wrapper is not probed: it may log, record or sleep at each step.
    """
    if wrapper_class in gym.Wrapper.__mro__:
        return True
    for name, method in vars(wrapper_class).items():
        uses = list(_find_step_uses(method.__code__)) if hasattr(method, "__code__") else []
        if uses != ([True] if name == "step" else []):
            return False
    return True


def _find_step_uses(code: CodeType) -> Iterator[bool]:
    """Yields, for each load of an attribute named `step`, whether it is a method call that runs at most once."""
    instructions = list(dis.get_instructions(code))
    jumps = [(each.jump_target, each.offset) for each in instructions if each.jump_target is not None]
    for load in instructions:
        if load.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and load.argval == "step":
            is_method_call = bool((load.arg or 0) & 1)
            yield is_method_call and not any(target <= load.offset <= source for target, source in jumps)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (False for _ in _find_step_uses(constant))


def _convert_limit(wrapper: gym.Wrapper, inner_limit: int) -> int:
    """Returns `inner_limit` in steps of `wrapper`, or an upper bound if the ratio is random or depends on the data."""
    # The longer limit is for a wrapper whose first step already reaches `inner_limit`.
    for probe_limit in (inner_limit, inner_limit + _MAX_PROBE_STEPS):
        with same_noise_afterwards(), warnings.catch_warnings(action="ignore"):
            first, second = (_count_inner_steps(wrapper, probe_limit, seed) for seed in range(2))
        if not (first[1:-1] and second[1:-1]):  # no step that the limit did not shorten
            continue
        if first == second and sum(first) >= probe_limit == inner_limit:
            return len(first) - 1
        reset_count = first[0] if first[0] == second[0] else 0
        return max(1, math.ceil((inner_limit - reset_count) / max(1, min(first[1:-1] + second[1:-1]))))
    return inner_limit  # the wrapper waits for an event that the stub never gives


def _count_inner_steps(wrapper: gym.Wrapper, inner_limit: int, seed: int) -> list[int]:
    """Returns the inner steps that a copy of `wrapper` takes in `reset`, and then in each `step` up to the limit."""
    stub = _StubEnv(wrapper.env, seed)
    timer = gym.wrappers.TimeLimit(stub, int(inner_limit))
    timer.reset(seed=seed)
    probe = object.__new__(type(wrapper))
    copies: dict[int, Any] = {id(inner): timer for inner in iterate_wrappers(wrapper.env)}
    copies |= {id(wrapper.unwrapped): stub, id(wrapper.env): timer, id(wrapper): probe}
    for name, value in vars(wrapper).items():
        try:
            vars(probe)[name] = copy.deepcopy(value, copies)
        except Exception:  # a file, a lock or a connection
            vars(probe)[name] = MagicMock()
    action_space = copy.deepcopy(wrapper.action_space)
    action_space.seed(seed)
    counts: list[int] = []
    while len(counts) <= _MAX_PROBE_STEPS and sum(counts) < inner_limit:
        stub.step_count = 0
        with suppress(Exception):  # the wrapper may fail on the stub's data, after it has taken its steps
            probe.step(action_space.sample()) if counts else probe.reset(seed=seed)
        if stub.step_count > _MAX_PROBE_STEPS:
            return []
        counts.append((timer._elapsed_steps or 0) - sum(counts))
    return counts


class _StubEnv(gym.Env):
    """Has the spaces of `env`, and returns random data."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.observation_space, self.action_space = copy.deepcopy((env.observation_space, env.action_space))
        self.observation_space.seed(seed)
        self.step_count = 0
        self._scalars = {name: value for name, value in vars(env.unwrapped).items() if np.isscalar(value)}

    def __getattr__(self, name: str) -> Any:
        return self._scalars[name] if name in self._scalars else MagicMock()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.observation_space.sample(), _RandomInfo(self.np_random)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.step_count += 1
        if self.step_count > _MAX_PROBE_STEPS:
            raise RuntimeError(f"the wrapper took more than {_MAX_PROBE_STEPS} inner steps in one call")
        reward = float(self.np_random.integers(-1, 2))
        return self.observation_space.sample(), reward, False, False, _RandomInfo(self.np_random)


class _RandomInfo(dict[str, Any]):
    """Returns 0 or 1 for any key, so that a wrapper whose ratio depends on `info` shows a varying ratio."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator

    def __missing__(self, key: str) -> int:
        return int(self.generator.integers(2))

    def __contains__(self, key: Any) -> bool:
        return bool(self.__missing__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]
