"""Chooses the `StatefulPolicy` implementation for a policy that is known to be stateful."""

import copy
import inspect
from typing import Any

from torch_ami.policies.adapters.base import Arguments, StatefulPolicy, Usage
from torch_ami.policies.adapters.copied import CopiedPolicy
from torch_ami.policies.adapters.detection import StateDetector
from torch_ami.policies.adapters.probes import undo_effects
from torch_ami.policies.adapters.replayed import ReplayedPolicy
from torch_ami.policies.adapters.swapped import SwappedPolicy
from torch_ami.policies.adapters.target import build_function, build_reach, get_owner, has_reset


def build_stateful_policy(detector: StateDetector, usage: Usage, arguments: Arguments) -> StatefulPolicy[Any]:
    """Returns the implementation for `detector.policy` under `usage`. `arguments` are those of the first call."""
    with detector.record.lock:
        is_self_contained = _is_self_contained(detector, usage, arguments)
        if is_self_contained and not usage.is_live and _try_copy(detector, usage) is not None:
            return CopiedPolicy(detector.policy)
    swapped = SwappedPolicy(detector.policy, is_self_contained)
    return ReplayedPolicy(swapped) if detector.opaque_objects and detector.can_reset_opaque else swapped


def _is_self_contained(detector: StateDetector, usage: Usage, arguments: Arguments) -> bool:
    """Returns whether the policy has `reset()` and keeps all its state in its own attributes.

    It does not if a call modifies a global, a closure or a class attribute that `reset()` then restores.
    """
    policy = detector.policy
    if not has_reset(get_owner(policy)) or inspect.isfunction(policy) or detector.uncopyable_objects:
        return False
    reach = build_reach(policy)
    if reach.is_entangled or any(map(has_reset, reach.shared)):
        return False
    if not reach.shared_indexes:
        return True
    if detector.opaque_objects and (policy := _try_copy(detector, usage)) is None:  # a probe would modify those
        return False
    with undo_effects(reach):
        get_owner(policy).reset()
        initial_values = reach.read()
        build_function(policy)(*copy.deepcopy(arguments))
        modified = reach.changes(initial_values).keys()
        get_owner(policy).reset()
        restored = modified - reach.changes(initial_values).keys()
    return not any(index in reach.shared_indexes for index, _ in restored)


def _try_copy(detector: StateDetector, usage: Usage) -> Any:
    """Returns a deep copy of the policy, or None if it holds a lock or a handle."""
    with undo_effects(detector.reach):  # copying seeds its generators
        try:
            return CopiedPolicy(detector.policy).get_initial_state(usage).policy
        except TypeError, RuntimeError:
            return None
