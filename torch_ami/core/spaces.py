"""Batches of values from a Gymnasium space.

A batch has the space's nesting (dicts and tuples), with arrays or tensors stacked along a first axis at
the leaves. Text, Sequence, Graph and OneOf values have no fixed shape, so their leaf is an object array.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space
from torch import Tensor

ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
type Batch = Any


def unknown_space(space: Space) -> TypeError:
    return TypeError(
        f"{type(space).__name__} is not a standard Gymnasium space. Wrap the environment to give one: "
        'gym.wrappers.FilterObservation(env, ["image", ...]) keeps only some keys of a Dict, and '
        "gym.wrappers.TransformObservation can make any other change."
    )


def leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Applies `function` to every array of a batch."""
    if isinstance(batch, dict):
        return {key: leaves(function, part) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(leaves(function, part) for part in batch)
    return function(batch)


def to_numpy(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def all_finite(array: np.ndarray) -> bool:
    """On a few numbers, counting takes half the time of `all`."""
    return np.count_nonzero(np.isfinite(array)) == array.size


def take(batch: Batch, index: Any) -> Batch:
    """A copy of the rows at `index`, which is an array."""
    if isinstance(batch, (dict, tuple)):
        return leaves(lambda leaf: take(leaf, index), batch)
    if isinstance(batch, Tensor):
        return batch[index]
    return copy.deepcopy(batch[index]) if batch.dtype.hasobject else batch.take(index, 0)


def stack(space: Space, items: Sequence[Any]) -> Batch:
    """A batch from single values."""
    if isinstance(space, ARRAYS):
        return np.array(items)
    if isinstance(space, spaces.Dict):
        return {key: stack(part, [item[key] for item in items]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [item[i] for item in items]) for i, part in enumerate(space.spaces))
    return np.fromiter(map(copy.deepcopy, items), dtype=object, count=len(items))


def unstack(space: Space, batch: Batch) -> list[Any]:
    """Single values from a batch. They share its memory."""
    if isinstance(space, spaces.Discrete):
        return batch.tolist()
    if isinstance(space, spaces.Dict):
        columns = [unstack(part, batch[key]) for key, part in space.spaces.items()]
        return [dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(unstack, space.spaces, batch, strict=True), strict=True))
    return [batch[i] for i in range(len(batch))]


def as_batch(space: Space, values: Any) -> Batch:
    """A user's batch, which may also be a list or an array of single values."""
    if isinstance(space, ARRAYS):
        return values if isinstance(values, Tensor) else np.asarray(values)
    if isinstance(space, spaces.Dict) and isinstance(values, Mapping):
        return {key: as_batch(part, values[key]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and isinstance(values, tuple):
        return tuple(as_batch(part, value) for part, value in zip(space.spaces, values, strict=True))
    return stack(space, values)


def is_single(space: Space, value: Any) -> bool:
    """Tells one value from a batch."""
    if isinstance(space, ARRAYS):
        return np.ndim(value) == len(space.shape or ())
    if isinstance(space, spaces.Dict):
        key = next(iter(space.spaces))
        return isinstance(value, Mapping) and is_single(space[key], value[key])
    if isinstance(space, spaces.Tuple):
        return isinstance(value, tuple) and is_single(space[0], value[0])
    return space.contains(value)


def describe(space: Space, discrete_dtype: bool = True) -> dict[str, Any]:
    """Returns the type and the constructor arguments of `space` as plain data.

    The dtype of a Discrete is included if it is not int64 and `discrete_dtype` is true. A checkpoint's settings omit
    it, so that they match those of checkpoints that never recorded it.
    """
    describe_part = partial(describe, discrete_dtype=discrete_dtype)
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", **bounds, "shape": space.shape, "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        dtype = {"dtype": str(space.dtype)} if discrete_dtype and space.dtype != np.int64 else {}
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **sizes, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": [int(size) for size in space.shape]}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [(key, describe_part(part)) for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
        return {"type": kind, "spaces": [describe_part(part) for part in space.spaces]}
    if isinstance(space, spaces.Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": describe_part(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else describe_part(space.edge_space)
        return {"type": "Graph", "node_space": describe_part(space.node_space), "edge_space": edges}
    raise unknown_space(space)


def _bound(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def rebuild(description: Any) -> Any:
    """The inverse of `describe`."""
    if not isinstance(description, dict):
        return description
    arguments = {name: rebuild(value) for name, value in description.items()}
    kind = arguments.pop("type")
    if kind == "Box":
        for end in ("low", "high"):
            arguments[end] = np.full(arguments["shape"], arguments[end], arguments["dtype"])
    elif kind == "Dict":
        arguments["spaces"] = [(key, rebuild(part)) for key, part in arguments["spaces"]]
    elif "spaces" in arguments:
        arguments["spaces"] = [rebuild(part) for part in arguments["spaces"]]
    return getattr(spaces, kind)(**arguments)
