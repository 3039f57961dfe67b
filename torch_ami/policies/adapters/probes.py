"""Probes: extra calls of a policy whose side effects are undone."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torch_ami.core.process import same_noise_afterwards
from torch_ami.core.reach import Changes, Reach
from torch_ami.core.spaces import leaves
from torch_ami.policies.actions import convert_to_array
from torch_ami.policies.adapters.base import UNRESETTABLE_STATE_MESSAGE, Arguments

_ROUNDING_TOLERANCE = 1e-6  # relative
_SOLVER_RTOL, _SOLVER_ATOL = 1e-2, 1e-3  # how far a warm start may move the solution of an iterative solver


@contextmanager
def undo_effects(reach: Reach) -> Iterator[None]:
    """Restores the data in `reach` and the random generators on exit."""
    before = reach.read()
    try:
        with same_noise_afterwards(reach.generators):
            yield
    finally:
        reach.write(reach.values_in(before, reach.changes(before)))


def compute_action(function: Callable[..., Any], arguments: Arguments, reach: Reach, overrides: Changes) -> Any:
    """Returns the action that `function` would give with `overrides` written to its data."""
    with undo_effects(reach):
        reach.write(overrides)
        return copy_action(function(*copy.deepcopy(arguments)))


def check_repeatable(function: Callable[..., Any], arguments: Arguments, reach: Reach) -> None:
    """Raises ValueError if identical calls give different actions, beyond the effect of a warm start.

    A warm start changes the action little, and less at each repetition. An integrator keeps drifting.
    """
    first, second, third = (compute_action(function, arguments, reach, {}) for _ in range(3))
    if is_same_action(first, second) and is_same_action(second, third):
        return
    first, second, third = map(_flatten_action, (first, second, third))
    if first.shape == second.shape == third.shape:
        drift = abs(third - second)
        is_drifting = drift > np.maximum(abs(second - first) / 2, _ROUNDING_TOLERANCE * abs(third))
        if np.allclose([second, third], first, _SOLVER_RTOL, _SOLVER_ATOL) and not is_drifting.any():
            return
    raise ValueError(UNRESETTABLE_STATE_MESSAGE)


def copy_action(action: Any) -> Any:
    """Returns a copy, since an action may be a view of data that is about to be restored."""
    return action.detach().clone() if isinstance(action, torch.Tensor) else copy.deepcopy(action)


def is_same_action(first: Any, second: Any) -> bool:
    try:
        np.testing.assert_equal(leaves(convert_to_array, first), leaves(convert_to_array, second))
    except AssertionError, ValueError:
        return False
    return True


def _flatten_action(action: Any) -> np.ndarray:
    if isinstance(action, dict | tuple | list):
        parts = action.values() if isinstance(action, dict) else action
        return np.concatenate([np.empty(0), *map(_flatten_action, parts)])
    array = convert_to_array(action).ravel()
    return array.astype(float) if array.dtype.kind in "biuf" else np.empty(0)
