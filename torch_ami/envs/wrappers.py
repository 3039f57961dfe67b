"""What can be read off a Gymnasium environment and its wrappers."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from platform import python_version
from typing import Any

import gymnasium as gym

from torch_ami.core.digest import described
from torch_ami.core.reach import Reach
from torch_ami.core.state import BY_PYTHON

# They change nothing that a policy sees or earns. The time limit is the horizon, which is a setting of its own.
_NEUTRAL = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.RenderCollection,
    gym.wrappers.HumanRendering,
)
_STANDARD_STREAMS = 3  # file descriptors


def iterate_wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def time_limit(env: gym.Env) -> int | None:
    limits = [
        wrapper._max_episode_steps for wrapper in iterate_wrappers(env) if isinstance(wrapper, gym.wrappers.TimeLimit)
    ]
    spec = env.unwrapped.spec
    return min(limits, default=spec.max_episode_steps if spec else None)


def arguments_of(env: gym.Env) -> dict[str, Any]:
    """The arguments that Gymnasium has recorded for it: simple ones as they are, and the others described."""
    spec = env.unwrapped.spec
    given = {name: value for name, value in (spec.kwargs if spec else {}).items() if name != "render_mode"}
    lists = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in given.items()}
    simple = {name: value for name, value in lists.items() if _is_simple(value)}
    others = {name: [value] for name, value in given.items() if name not in simple and value is not None}
    for wrapper in iterate_wrappers(env):
        if hasattr(wrapper, "_saved_kwargs") and not isinstance(wrapper, _NEUTRAL):
            others.setdefault(type(wrapper).__name__, []).append(wrapper._saved_kwargs)

    def texts(with_code: bool) -> dict[str, str]:
        return {name: "".join(described(part, with_code) for part in parts) for name, parts in others.items()}

    return {**simple, "described": texts(with_code=False), BY_PYTHON: {python_version(): texts(with_code=True)}}


def _is_simple(value: Any) -> bool:
    return all(map(_is_simple, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)


def writes_files(env: gym.Env) -> bool:
    """Whether a wrapper holds a folder, or a file open for writing. Its copies would overwrite each other's files."""
    for wrapper in iterate_wrappers(env):
        parts = list(vars(wrapper).values())
        if any(isinstance(part, str | os.PathLike) and os.path.isdir(part) for part in parts):
            return True
        for part in Reach(parts, outside=(gym.Env,)).held:
            with suppress(OSError, ValueError):  # it is closed, or no file
                if isinstance(part, io.IOBase) and part.writable() and part.fileno() >= _STANDARD_STREAMS:
                    return True
    return False
