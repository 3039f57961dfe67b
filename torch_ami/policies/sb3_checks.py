"""Checks that a Stable-Baselines3 model is given the observations and has the actions that it was trained with."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, flatdim

from torch_ami.core.spaces import ARRAYS

_FUNCTION_ADVICE = "pass a function that converts, around model.predict(observation, deterministic=True)[0]"


def get_part(value: Any, key: Any) -> Any:
    """Returns the entry `key` of a dict or a `Dict` space, or None if it has none. Other values are returned whole."""
    return value.get(key) if isinstance(value, dict | Dict) else value


def _get_parts(space: Space) -> dict[Any, Space]:
    return dict(space.spaces) if isinstance(space, Dict) else {None: space}


def _get_bounds(space: Any) -> np.ndarray:
    """Returns the lowest and highest values of an array space, with shape (2, size)."""
    if isinstance(space, Box):
        return np.stack([space.low.ravel(), space.high.ravel()])
    if isinstance(space, MultiBinary):
        return np.stack([np.zeros(space.shape).ravel(), np.ones(space.shape).ravel()])
    sizes = space.n if isinstance(space, Discrete) else space.nvec
    return np.stack([np.ravel(space.start), np.ravel(space.start + sizes - 1)])


def _is_continuous(space: Space) -> bool:
    return np.issubdtype(space.dtype, np.floating)


def _is_image(space: Space) -> bool:
    return isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) == 3


def check_action_space(model_space: Space, env_space: Space, rescale: bool | None) -> None:
    """Raises ValueError unless the spaces have the same values, or `rescale` says how their bounds correspond."""
    if model_space == env_space:
        return
    advice = f"Wrap the environment as in training, or {_FUNCTION_ADVICE}."
    if isinstance(model_space, ARRAYS) and isinstance(env_space, ARRAYS):
        shapes = [[size for size in space.shape or () if size != 1] for space in (model_space, env_space)]
        are_boxes = isinstance(model_space, Box) and isinstance(env_space, Box)
        if shapes[0] == shapes[1] and (are_boxes or not (_is_continuous(model_space) or _is_continuous(env_space))):
            compare = np.allclose if are_boxes else np.array_equal
            has_equal_bounds = compare(_get_bounds(model_space), _get_bounds(env_space))
            if has_equal_bounds or (rescale is not None and (are_boxes or not rescale)):
                return
            if are_boxes:
                advice = (
                    "If it was trained under RescaleAction, pass ami.SB3Policy(model, rescale=True), and otherwise "
                    "rescale=False."
                )
            else:
                advice += " If its actions have the same meaning in both, pass ami.SB3Policy(model, rescale=False)."
    raise ValueError(f"the model's action_space is {model_space}, but the environment's is {env_space}. {advice}")


def check_observation_space(model_space: Space, env_space: Space, statistics: Any) -> None:
    """Raises ValueError unless the model and the `statistics` of its `VecNormalize` take values from `env_space`."""
    model_parts, env_parts = _get_parts(model_space), _get_parts(env_space)
    if model_parts.keys() != env_parts.keys() or not all(
        _accepts_observations(part, env_parts[key], get_part(statistics, key) is not None)
        for key, part in model_parts.items()
    ):
        raise ValueError(
            f"the model's observation_space is {_describe_space(model_space)}, but the environment's is "
            f"{_describe_space(env_space)}. {_format_wrapper_advice(model_space, env_space)}"
        )
    if statistics is None:
        return
    for key, moments in statistics.items() if isinstance(statistics, dict) else [(None, statistics)]:
        if key not in env_parts or find_stacking(np.shape(moments.mean), env_parts[key].shape) is None:
            raise ValueError(
                f"vec_normalize has statistics of shape {np.shape(moments.mean)}{f' for {key!r}' if key else ''}, "
                f"which do not fit the observation_space {_describe_space(env_space)}. Pass the VecNormalize that "
                "the model was trained with: ami.SB3Policy(model, VecNormalize.load(path, venv))"
            )


def _accepts_observations(model_space: Space, env_space: Space, is_normalized: bool) -> bool:
    if not (isinstance(model_space, ARRAYS) and isinstance(env_space, ARRAYS)):
        return model_space == env_space
    shape = env_space.shape or ()
    # `predict` moves an image's channels first, but only after it has been normalized.
    is_transposed = _is_image(model_space) and not is_normalized and model_space.shape == (*shape[2:], *shape[:2])
    if model_space.shape != shape and not is_transposed:
        return False
    model_bounds, env_bounds = _get_bounds(model_space), _get_bounds(env_space)
    if isinstance(model_space, Box) and isinstance(env_space, Box):
        highs = np.array([model_bounds.max(), env_bounds.max()])
        is_scaled_image = _is_image(model_space) != _is_image(env_space) and highs.min() == 1 and highs.max() == 255
        return is_normalized or not is_scaled_image
    if isinstance(env_space, Box) and np.isinf(env_bounds).all():  # the default for logs. See check_discrete_values
        return True
    return np.array_equal(model_bounds, env_bounds) and not _is_continuous(env_space)


def check_discrete_values(model_space: Space, observations: Any) -> None:
    """Raises ValueError if a batch has real numbers that a discrete part of `model_space` does not contain."""
    for key, part in _get_parts(model_space).items():
        values = get_part(observations, key)
        if isinstance(part, Discrete | MultiDiscrete | MultiBinary) and values.dtype.kind == "f":
            rows = values.reshape(len(values), -1)
            if (invalid := rows != rows.round().clip(*_get_bounds(part))).any():
                raise ValueError(
                    f"the model's observation_space is {model_space}, but an observation has the value "
                    f"{rows[invalid][0]:g}. Wrap the environment as in training, or {_FUNCTION_ADVICE}."
                )


def _describe_space(space: Space) -> str:
    return f"a {space.dtype} Box of shape {space.shape}" if isinstance(space, Box) else str(space)


def find_stacking(frame_shape: Any, stacked_shape: Any) -> tuple[int, int] | None:
    """Returns the frame count and the axis (-1 or 0) with which `VecFrameStack` gives `stacked_shape`, or None."""
    if frame_shape == stacked_shape:
        return 1, -1
    for axis in (-1, 0) if frame_shape and stacked_shape else ():
        shape, count = list(frame_shape), stacked_shape[axis] // frame_shape[axis]
        shape[axis] *= count
        if tuple(shape) == stacked_shape:
            return count, axis
    return None


def _format_wrapper_advice(model_space: Space, env_space: Space) -> str:
    model_parts, env_parts = _get_parts(model_space), _get_parts(env_space)
    if model_parts.keys() < env_parts.keys():
        return f"Remove the other keys: env = gym.wrappers.FilterObservation(env, {list(model_parts)})"
    if model_parts.keys() == env_parts.keys() and (wrapper := _format_frame_stack(model_parts, env_parts)):
        return (
            "If it was trained under VecFrameStack, which concatenates frames and pads with zeros, wrap the "
            f"environment, and give other policies the last frame: env = {wrapper}"
        )
    if isinstance(model_space, Box) and env_space.is_np_flattenable and model_space.shape == (flatdim(env_space),):
        return "If it was trained on flattened observations, write env = gym.wrappers.FlattenObservation(env)"
    return f"Wrap the environment as in training (VecTransposeImage included), or {_FUNCTION_ADVICE}."


def _format_frame_stack(model_parts: dict[Any, Space], env_parts: dict[Any, Space]) -> str | None:
    """Returns the source of wrappers around `env` that equal the model's `VecFrameStack`, or None if it had none."""
    counts, values, frame_spaces, stacked_spaces, contains_zero = set(), {}, {}, {}, True
    for key, part in env_parts.items():
        if not (isinstance(part, Box) and isinstance(model_parts[key], Box)):
            return None
        shape = model_parts[key].shape or ()
        stacking = find_stacking(part.shape, shape)
        if stacking is None and _is_image(model_parts[key]):  # the model has channels first
            shape = (*shape[1:], shape[0])
            stacking = find_stacking(part.shape, shape)
        if stacking is None:
            return None
        counts.add(stacking[0])
        values[key] = f"np.concatenate({'x' if key is None else f'x[{key!r}]'}, {stacking[1]})"
        frame_spaces[key], stacked_spaces[key] = _format_box(part, part.shape), _format_box(part, shape)
        contains_zero &= bool((part.low <= 0).all() and (part.high >= 0).all())
    if len(counts) > 1 or counts == {1}:
        return None

    def format_parts(parts: dict[Any, str], template: str = "gym.spaces.Dict({})") -> str:
        return parts.get(None) or template.format("{" + ", ".join(f"{key!r}: {x}" for key, x in parts.items()) + "}")

    # Gymnasium clips its zero padding to the bounds, so those must include 0.
    env = (
        "env" if contains_zero else f"gym.wrappers.TransformObservation(env, lambda x: x, {format_parts(frame_spaces)})"
    )
    stacked = f'gym.wrappers.FrameStackObservation({env}, {counts.pop()}, padding_type="zero")'
    if None in env_parts and len(env_parts[None].shape or ()) == 1:
        return f"gym.wrappers.FlattenObservation({stacked})"
    function = f"lambda x: {format_parts(values, '{}')}"
    return f"gym.wrappers.TransformObservation({stacked}, {function}, {format_parts(stacked_spaces)})"


def _format_box(space: Box, shape: tuple[int, ...]) -> str:
    bounds = "-np.inf, np.inf" if _is_continuous(space) else f"{min(0, space.low.min())}, {max(0, space.high.max())}"
    return f"gym.spaces.Box({bounds}, {shape}, np.{space.dtype})"


def check_normalization(model: Any, vec_normalize: Any) -> None:
    """Raises ValueError if `model` shows that it was trained under `VecNormalize`, and its statistics are missing."""
    if vec_normalize is not None:
        if not vec_normalize.norm_obs:
            return
        statistics = vec_normalize.obs_rms
        moments = statistics.values() if isinstance(statistics, dict) else [statistics]
        if any(np.any(each.mean != 0) or np.any(each.var != 1) for each in moments):
            return
    if _shows_normalization(model):
        raise ValueError(
            "the model was trained under VecNormalize, but its observation statistics were not loaded. Pass "
            'ami.SB3Policy(model, VecNormalize.load("vecnormalize.pkl", venv)). If only rewards were normalized '
            "(norm_obs=False), pass ami.SB3Policy(model, vec_normalize=False)."
        )


def _shows_normalization(model: Any) -> bool:
    """On-policy algorithms set `_last_original_obs` only under `VecNormalize`. Off-policy ones always set it.

    Normalized observations are float32, whatever the type of the space. `_last_obs` is None after `load(path, env)`.
    """
    originals, latest = getattr(model, "_last_original_obs", None), getattr(model, "_last_obs", None)
    if originals is None:
        return False
    for key, space in _get_parts(model.observation_space).items():
        observation = get_part(latest, key)
        if not isinstance(space, Box) or _is_image(space) or np.array_equal(observation, get_part(originals, key)):
            continue
        is_float32 = observation is not None and observation.dtype == np.float32
        if hasattr(model, "replay_buffer"):
            if is_float32 and space.dtype != np.float32:
                return True
        elif is_float32 or observation is None:
            return True
    return False
