"""Finds opaque objects: iterators and compiled objects, whose state Python can neither read nor restore."""

import ctypes
import functools
import io
import pickle
import struct
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torch_ami.core.reach import Reach, get_slot_names
from torch_ami.policies.adapters.target import find_resettables

# Compiled types of these packages are data that `Reach` reads, or infrastructure such as locks.
_TRANSPARENT_PACKAGES = sys.stdlib_module_names - {"ctypes", "_ctypes"} | {"numpy", "pandas", "torch"}
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE: the type was created at run time


def find_opaque_objects(reach: Reach) -> list[Any]:
    return [instance for instance in reach.objects if _is_opaque_type(type(instance))]  # type: ignore[arg-type]


def find_opaque_owners(reach: Reach) -> list[Any]:
    """Returns the objects with `reset()` that hold an opaque object."""
    return find_resettables(reach.owners[id(instance)] for instance in find_opaque_objects(reach))


@functools.lru_cache(maxsize=1024)
def _is_opaque_type(kind: type) -> bool:
    if issubclass(kind, ctypes.CDLL | torch.ScriptModule | torch.ScriptObject):
        return True
    compiled_bases = [base for base in kind.__mro__ if _has_compiled_fields(base)]
    if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
        return bool(compiled_bases)
    if not compiled_bases:
        return False
    base = compiled_bases[-1]
    if base.__module__ == "builtins":  # also the default module of extension types, as with PyO3
        return bool(base.__flags__ & _HEAP_TYPE_FLAG)
    package = str(base.__module__).partition(".")[0]
    is_cython_function = base.__name__.endswith("cython_function_or_method")  # code, such as `numpy.random.random`
    return package not in _TRANSPARENT_PACKAGES and not is_cython_function


def _has_compiled_fields(kind: type) -> bool:
    """Returns whether instances are larger than an `object` plus their `__slots__`."""
    return kind.__basicsize__ > object.__basicsize__ + struct.calcsize("P") * len(get_slot_names(kind))


def is_copyable(opaque_object: Any) -> bool:
    """Returns whether a deep copy has its own state. `__deepcopy__` does not show that: casadi's is shallow."""
    if isinstance(opaque_object, torch.ScriptModule):
        return True
    try:
        opaque_object.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:  # each binding library raises its own type
        return False
    return not isinstance(opaque_object, Iterator | ctypes.CDLL)
