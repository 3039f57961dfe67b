"""Rejects stateful policies that depend on the wall clock, which a simulator does not follow."""

import time
from collections.abc import Callable
from typing import Any

from torch_ami.core.reach import Changes, Reach
from torch_ami.policies.adapters.base import Arguments
from torch_ami.policies.adapters.probes import compute_action, is_same_action

_CLOCKS = ((time.monotonic, 1), (time.perf_counter, 1), (time.time, 1), (time.monotonic, 10**9), (time.time, 10**9))
CHECKED_CALL_COUNT = 64  # the first calls of a policy, at which it is checked


def check_clock_independence(function: Callable[..., Any], arguments: Arguments, reach: Reach) -> None:
    """Raises ValueError if the action changes when the timestamps stored in `reach` are one second earlier."""
    shifted = _shift_timestamps(reach.numbers())
    if not shifted:
        return
    if not is_same_action(*(compute_action(function, arguments, reach, overrides) for overrides in ({}, shifted))):
        raise ValueError(
            "it reads the wall clock, so its actions depend on the speed of this computer. Give it the "
            "environment's time step, as in: lambda x: pid(x[0], dt=0.05)"
        )


def _shift_timestamps(numbers: Changes) -> Changes:
    """Returns those `numbers` that are the current time, in seconds or nanoseconds, minus one second."""
    readings = [(clock() * unit, unit) for clock, unit in _CLOCKS]
    return {
        key: value - unit
        for key, value in numbers.items()
        for now, unit in readings
        if now - unit < value <= now + unit / 1000 and (unit > 1 or isinstance(value, float))
    }
