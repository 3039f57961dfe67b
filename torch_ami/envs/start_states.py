"""Resets a Gymnasium environment to a given state, with the observation and the `info` of that state."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from torch_ami.core.process import same_noise_afterwards

type SetState = Callable[[gym.Env, np.ndarray], Any]
_MAX_FROZEN_READS = 100_000  # ends a rejection-sampling loop that waits for a frozen attribute to change


def reset_to_state(env: gym.Env, seed: int, state: np.ndarray, set_state: SetState) -> tuple[Any, Mapping[str, Any]]:
    """Returns `env.reset(seed=seed)`, with `state` set inside the innermost reset so that every wrapper sees it."""
    inner: Any = env.unwrapped
    original_reset = inner.reset
    stale_info: dict[str, Any] = {}
    compute_info: Callable[[], Mapping[str, Any]] = dict

    def reset_inner(*, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        nonlocal stale_info, compute_info
        drawn_observation, info = original_reset(seed=seed, options=options)
        drawn_observation = copy.deepcopy(drawn_observation)
        if (observation := set_state(inner, state)) is None:
            raise TypeError("set_state(env, state) must return the observation of that state, or (observation, info)")
        if _includes_info(observation, inner.observation_space):
            return observation[0], info | observation[1]
        refreshed = _get_builtin_info(inner)
        stale_info = {key: value for key, value in info.items() if key not in refreshed}
        stale_observation = None if data_equivalence(drawn_observation, observation, True) else drawn_observation
        compute_info = partial(_compute_frozen_info, inner, seed, options, stale_observation)
        return observation, info | refreshed

    inner.reset = reset_inner
    try:
        observation, info = env.reset(seed=seed)
    finally:
        del inner.reset
    stale_keys = [key for key, value in stale_info.items() if key in info and info[key] is value]
    return observation, _LazyInfo(info, stale_keys, compute_info) if stale_keys else info


def _includes_info(result: Any, space: gym.Space) -> bool:
    """Whether `result` is (observation, info), and not an observation from a `Tuple` space that ends in a `Dict`."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        return False
    if not (isinstance(space, gym.spaces.Tuple) and len(space) == 2 and isinstance(space[1], gym.spaces.Dict)):
        return True
    return result[1].keys() != space[1].keys()


def _get_builtin_info(env: Any) -> dict[str, Any]:
    """Returns the state-dependent entries of the reset `info` of Gymnasium's own environments."""
    family = _get_family(env)
    if ".mujoco." in family:
        return env._get_reset_info()
    return {"action_mask": env.action_mask(env.s)} if family.endswith(".taxi") else {}


def _compute_frozen_info(env: gym.Env, seed: int | None, options: Any, stale_observation: Any) -> Mapping[str, Any]:
    """Returns the `info` of `reset` on a copy of `env` whose attributes cannot change, and so of its current state.

    If that `reset` still returns `stale_observation`, it does not read the state from the attributes.
    """
    read_counter = itertools.count()

    def read_attribute(value: Any, _: gym.Env) -> Any:
        if next(read_counter) > _MAX_FROZEN_READS:
            raise RuntimeError(f"reset read more than {_MAX_FROZEN_READS} attributes")
        return copy.deepcopy(value)

    attributes = vars(env) | {"render_mode": None}
    properties = {
        name: property(partial(read_attribute, value), lambda *_: None)
        for name, value in attributes.items()
        if not name.startswith("_np_random")
    }
    message = (
        f"a policy or guard takes info, but the info of {type(env).__name__}.reset cannot be recomputed for a start "
        "state. Return both from set_state(env, state): return observation, info"
    )
    try:
        frozen: Any = object.__new__(type(type(env).__name__, (type(env),), properties | {"__del__": lambda _: None}))
        with same_noise_afterwards():
            observation, info = frozen.reset(seed=seed, options=options)
    except Exception as error:
        raise ValueError(message) from error
    if stale_observation is not None and data_equivalence(observation, stale_observation, True):
        raise ValueError(message)
    return info


class _LazyInfo(Mapping[str, Any]):
    """`info`, with the values of `stale_keys` replaced on first use. Most runs never read the info of a reset."""

    def __init__(
        self, info: dict[str, Any], stale_keys: list[str], compute_info: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.info = info
        self.stale_keys = stale_keys
        self.compute_info = compute_info

    @cached_property
    def _entries(self) -> dict[str, Any]:
        kept = {key: value for key, value in self.info.items() if key not in self.stale_keys}
        return {**self.compute_info(), **kept}

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _get_family(env: gym.Env) -> str:
    """Returns the module of the nearest base class of `env` among Gymnasium's environments, or ""."""
    return next((base.__module__ for base in type(env).__mro__ if base.__module__.startswith("gymnasium.envs.")), "")


def set_builtin_state(env: Any, state: np.ndarray) -> Any:
    """The default `set_state`, for classic control, toy text and MuJoCo."""

    def check_size(size: int) -> np.ndarray:
        if state.shape != (size,):
            raise ValueError(f"a state of {type(env).__name__} has {size} numbers, but this start has {state.size}")
        return state

    family = _get_family(env)
    if ".mujoco." in family:
        env.set_state(*np.split(check_size(env.model.nq + env.model.nv), [env.model.nq]))
        return env._get_obs()
    if ".classic_control." in family:
        env.state = check_size(len(env.state))
        observe = getattr(env, "_get_obs", None) or getattr(env, "_get_ob", None)
        return observe() if observe else state.astype(np.float32)
    if ".toy_text." in family and hasattr(env, "s"):
        if check_size(1)[0] not in range(env.observation_space.n):
            raise ValueError(f"the start {state[0]:g} is not a state in {env.observation_space}")
        env.s = int(state[0])
        return env.s
    raise ValueError(
        f"the state of {type(env).__name__} cannot be set. Give starts as reset seeds, or a function that sets it: "
        "ami.GymEnv(env, set_state=...)"
    )
