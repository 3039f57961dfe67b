"""Users' arguments and policies as text that reads the same in every process."""

import enum
import functools
import hashlib
import os
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 6  # deeper than any configuration; it also ends cycles
_LONGEST = 80  # characters of a description that are kept as they are


def described(thing: Any, with_code: bool, depth: int = _DEPTH) -> str:
    """Equal for equal data, inside functions too. A long one is shortened to its hash.

    `with_code` also tells functions apart by their bytecode, which holds for one version of Python only.
    """
    text = _text(thing, with_code, depth)
    return text if len(text) <= _LONGEST else f"{text[:20]}…{_hash(text.encode())}"


def _text(thing: Any, with_code: bool, depth: int) -> str:
    if isinstance(thing, np.generic):
        thing = thing.item()
    if isinstance(thing, int | float | str | bytes | os.PathLike | enum.Enum | range | None):
        return repr(thing)
    if isinstance(thing, Tensor):
        thing = thing.detach().to("cpu", torch.float64).numpy()
    if isinstance(thing, np.ndarray) and thing.dtype != object:
        return f"array{list(thing.shape)} {_hash(thing.tobytes())}"
    name = getattr(thing, "__name__", None) if isinstance(thing, type | types.ModuleType) else None
    if name or not depth or (isinstance(thing, types.CodeType) and not with_code):
        return name or type(thing).__name__
    parts = [described(part, with_code, depth - 1) for part in _parts(thing)]
    if isinstance(thing, Mapping | set | frozenset):
        parts.sort()
    return f"{type(thing).__name__}({', '.join(parts)})"


def _parts(thing: Any) -> Any:
    if isinstance(thing, Mapping):
        return thing.items()
    if isinstance(thing, list | tuple | set | frozenset | np.ndarray):
        return thing
    if isinstance(thing, nn.Module):
        return thing.state_dict().values()
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, types.MethodType):
        return thing.__name__, thing.__self__
    if isinstance(thing, types.CodeType):
        return thing.co_code, thing.co_consts, thing.co_names
    if isinstance(thing, types.FunctionType):
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return thing.__code__, thing.__defaults__, cells
    public = {name: part for name, part in getattr(thing, "__dict__", {}).items() if not name.startswith("_")}
    return [public] if public else [getattr(thing, "__name__", None)]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
