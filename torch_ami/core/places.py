"""Reading, comparing and restoring one piece of a user's mutable data."""

import enum
import functools
import math
import types
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Missing(enum.Enum):
    """An enum, so that the sentinel keeps its identity in copies and pickles."""

    MISSING = enum.auto()


MISSING = _Missing.MISSING  # the value of a name that is not bound
ATOMS = (int, float, complex, str, bytes, type(None), np.generic, range)


class Place(NamedTuple):
    """Somewhere that data can change: `thing` itself, or with `names`, only those of its entries."""

    thing: Any
    names: tuple[str, ...] | None
    owners: tuple[Any, ...]  # the objects that hold it through their attributes, from the outermost; or its code


NOWHERE = Place(None, (), ())


def size_of(thing: Any) -> int:
    if isinstance(thing, np.ndarray | Tensor):
        return math.prod(thing.shape)
    return len(thing) if isinstance(thing, dict | list | set | deque) else 1


def has_entries(place: Place) -> bool:
    return place.names is not None or isinstance(place.thing, dict)


def get_identity(place: Place) -> tuple[int, Any]:
    """Returns a key that is equal for the same place in two object graphs."""
    return id(place.thing), place.names


def holds_references(place: Place) -> bool:
    """Returns whether the place's values are the objects it refers to, and not a copy of a container's content."""
    return has_entries(place) or isinstance(place.thing, types.CellType)


def read_place(place: Place) -> Any:
    thing = place.thing
    if place.names is not None:
        get = thing.get if isinstance(thing, dict) else functools.partial(getattr, thing)
        return {name: get(name, MISSING) for name in place.names}
    if isinstance(thing, types.CellType):
        try:
            return thing.cell_contents
        except ValueError:  # not bound yet
            return MISSING
    if isinstance(thing, Tensor):
        return thing.detach().clone()
    if isinstance(thing, np.ndarray):
        return thing.copy()
    return dict(thing) if isinstance(thing, dict) else list(thing)


def read_entry(place: Place, key: Any) -> Any:
    """Returns the value that `write_place` writes for `key`, without copying the other entries."""
    if isinstance(place.thing, dict):
        return place.thing.get(key, MISSING)
    return read_place(place) if place.names is None else getattr(place.thing, key, MISSING)


def write_place(place: Place, key: Any, value: Any) -> None:
    thing = place.thing
    if isinstance(thing, dict):
        if value is MISSING:
            thing.pop(key, None)
        else:
            thing[key] = value
    elif place.names is not None:
        if value is MISSING:
            delattr(thing, key)
        else:
            setattr(thing, key, value)
    elif isinstance(thing, types.CellType):
        thing.cell_contents = value
    elif isinstance(thing, Tensor):
        thing.detach().copy_(value)
    elif isinstance(thing, np.ndarray):
        thing[...] = value
    elif isinstance(thing, set):
        thing.clear()
        thing.update(value)
    else:
        thing.clear()
        thing.extend(value)


def same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, ATOMS) and type(old) is type(new) and bool(old == new))


def same_content(thing: Any, old: Any, new: Any) -> bool:
    if isinstance(thing, Tensor):
        return thing.is_meta or torch.equal(old.nan_to_num(), new.nan_to_num())
    if isinstance(thing, np.ndarray):
        return old.tobytes() == new.tobytes()
    if isinstance(thing, types.CellType):
        return same(old, new)
    return len(old) == len(new) and all(map(same, old, new, strict=True))
