"""Detects undeclared state: behind a lambda or a partial, in a global, or in an object without `reset()`.

A call that modifies reachable data may be harmless, as with a counter or a cache. The data is state only if the
policy then gives another action than it would with the original values.
"""

import weakref
from collections.abc import Iterator
from typing import Any

from torch_ami.core.places import ATOMS, Place, get_identity, holds_references
from torch_ami.core.reach import Changes, Reach, State
from torch_ami.policies.adapters.base import Usage
from torch_ami.policies.adapters.opaque import find_opaque_objects, find_opaque_owners, is_copyable
from torch_ami.policies.adapters.probes import check_repeatable, compute_action, is_same_action
from torch_ami.policies.adapters.target import build_function, build_reach, find_resettables, get_owner, has_reset
from torch_ami.policies.adapters.variables import find_variables, get_record

WARMUP_CALL_COUNT = 16  # the first calls, at which every check runs
_MONITORED_CALL_COUNT = 2048  # the first calls, at which changes are detected
_MAX_CHEAP_PLACE_COUNT = 16  # up to this size, detecting changes takes microseconds and runs at every call
MAX_MONITORED_SIZE = 64  # items of a container that no warmup call has modified


# Those that have left modifications from live use in the user's objects, by id.
_live_detectors: weakref.WeakValueDictionary[int, StateDetector] = weakref.WeakValueDictionary()


def is_check_due(call_count: int) -> bool:
    """Returns True during the warmup and at powers of two."""
    return call_count <= WARMUP_CALL_COUNT or call_count.bit_count() == 1


class StateDetector:
    """Calls a policy that is assumed to be stateless, until it finds evidence of state.

    Attributes:
        opaque_objects, uncopyable_objects: its opaque objects, and those that a deep copy would not duplicate.
        can_reset_opaque: whether the policy, or an object that holds an opaque one, has `reset()`.
        is_stateful: whether state was found. The call that finds it is undone, and its result is None.
        original_values: the original value of each location that calls have modified.
        modifying_call_count: the calls since the first modification, including that call.
        final_values: the values of those locations just before state was found, unless `reset()` must run first.
    """

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.function = build_function(policy)
        self.record = get_record(get_owner(policy))
        self.is_stateful = False
        self.original_values: Changes = {}
        self.final_values: Changes = {}
        self.modifying_call_count = 0
        self._call_count = self._repeatability_call_count = 0
        self._has_been_called = False
        self._scan_policy()

    def _scan_policy(self) -> None:
        """Builds the object graph, and looks for evidence of state that needs no call."""
        self.reach = build_reach(self.policy)
        self.opaque_objects = find_opaque_objects(self.reach)
        self.uncopyable_objects = [instance for instance in self.opaque_objects if not is_copyable(instance)]
        self.can_reset_opaque = has_reset(get_owner(self.policy)) or bool(find_opaque_owners(self.reach))
        self.is_stateful |= (
            (bool(self.opaque_objects) and self.can_reset_opaque)
            or any(isinstance(instance, Iterator) for instance in self.opaque_objects)
            or self._reaches_state_variable(is_live=False)
        )

    def call_policy(self, observation: Any, usage: Usage) -> Any:
        """Returns the action, or None if this call sets `is_stateful`."""
        if not self._has_been_called:
            with self.record.lock:
                if not self._has_been_called and not self.original_values:
                    self._scan_policy()  # the user may have bound a variable since construction
                self._has_been_called = True
        if self.is_stateful:
            return None
        if self.opaque_objects and usage.episode_count and not usage.is_plain_loop:
            if is_check_due(self._repeatability_call_count + 1):
                with self.record.lock:
                    check_repeatable(self.function, (observation,), self.reach)
            self._repeatability_call_count += 1
        if not self.reach.places:
            return self.function(observation)
        self._call_count += 1
        is_cheap = len(self.reach.places) <= _MAX_CHEAP_PLACE_COUNT and not self.original_values
        if not (is_cheap or self._call_count <= _MONITORED_CALL_COUNT or is_check_due(self._call_count)):
            self.modifying_call_count += bool(self.original_values)
            return self.function(observation)
        with self.record.lock:
            return self._call_and_compare(observation, usage)

    def _call_and_compare(self, observation: Any, usage: Usage) -> Any:
        reach, is_live = self.reach, usage.is_live
        if self._call_count == WARMUP_CALL_COUNT:
            reach.forget_large({index for index, _ in self.original_values}, MAX_MONITORED_SIZE)
        if self.is_stateful:  # another thread found it
            return None
        if (self.original_values or self._call_count <= WARMUP_CALL_COUNT) and self._reaches_state_variable(is_live):
            self._mark_stateful()
            return None
        if self._call_count <= WARMUP_CALL_COUNT:
            self._merge_live_originals()
        if self.original_values:
            return self._compare_with_original(observation, usage)
        before = reach.read()
        action = self.function(observation)
        changes = reach.changes(before)
        return action if not changes or self._accept_changes(before, changes, usage) else None

    def _compare_with_original(self, observation: Any, usage: Usage) -> Any:
        """Returns the action, or None if the original values would give another one."""
        reach = self.reach
        expected = compute_action(self.function, (observation,), reach, self.original_values)
        before = reach.read()
        current_values = reach.values_in(before, self.original_values)
        created = self._build_created_reach(current_values)
        created_before = created.read()
        action = self.function(observation)
        changes = reach.changes(before)
        if is_same_action(action, expected):
            return action if self._accept_changes(before, changes, usage) else None
        reach.write(reach.values_in(before, changes))
        created.write(created.values_in(created_before, created.changes(created_before)))
        self.final_values = {} if self._modifies_resettable(changes) else current_values
        self._mark_stateful()
        return None

    def _build_created_reach(self, current_values: Changes) -> Reach:
        """Returns the graph of the objects that earlier calls have created and stored."""
        places = self.reach.places
        values = (value for (index, _), value in current_values.items() if holds_references(places[index]))
        return build_reach(tuple(value for value in values if not isinstance(value, ATOMS)))

    def _accept_changes(self, before: State, changes: Changes, usage: Usage) -> bool:
        """Records the `changes` of a call as harmless so far. If they are state, undoes them and returns False."""
        previous_values = self.reach.values_in(before, changes)
        if self._modifies_resettable(changes):
            self.reach.write(previous_values)
            self._mark_stateful()
            return False
        self.original_values = previous_values | self.original_values
        self.modifying_call_count += 1
        if usage.is_live and usage.episode_count:
            _live_detectors[id(self)] = self
        return True

    def _modifies_resettable(self, changes: Changes) -> bool:
        return bool(find_resettables(self.reach.places[index].owners for index, _ in changes))

    def _merge_live_originals(self) -> None:
        """Takes over the original values of the locations that another adapter has modified in live use."""
        detectors = (reference() for reference in _live_detectors.valuerefs())
        if not (others := [other for other in detectors if other is not None and other is not self]):
            return
        indexes = self.reach.find_indexes()
        for other in others:
            entries = other._list_originals()
            shared_values = [value for place, _, value in entries if get_identity(place) in indexes]
            if not shared_values:
                continue
            replaced_objects = build_reach(tuple(shared_values)).owners
            for place, key, value in entries:
                if get_identity(place) not in indexes and id(place.thing) in replaced_objects:
                    indexes[get_identity(place)] = self.reach.add_place(place)
                if get_identity(place) in indexes:
                    self.original_values.setdefault((indexes[get_identity(place)], key), value)
            self.modifying_call_count += 1  # so that neither takes all modifications for its own
            other.modifying_call_count += 1

    def _list_originals(self) -> list[tuple[Place, Any, Any]]:
        return [(self.reach.places[index], key, value) for (index, key), value in list(self.original_values.items())]

    def _reaches_state_variable(self, is_live: bool) -> bool:
        """Returns whether another adapter has found state without `reset()` here, which live use may have modified."""
        variables = (variable for place in self.reach.places for variable in find_variables(place))
        return any(not variable.is_resettable and (is_live or variable.is_live) for variable in variables)

    def _mark_stateful(self) -> None:
        """Restores the original values, except in locations that hold a live episode's value."""
        self.is_stateful = True
        for (index, key), value in self.original_values.items():
            if not any(
                variable.key == key and variable.is_live for variable in find_variables(self.reach.places[index])
            ):
                self.reach.write({(index, key): value})
        self.original_values = {}

    def __getstate__(self) -> tuple[Any, ...]:
        """A place is stored as its path, unless a call has replaced the object so that it has none."""
        reach = build_reach(self.policy) if self.original_values else self.reach
        paths = {identity: reach.paths[index] for identity, index in reach.find_indexes().items()}
        entries = [
            (paths.get(get_identity(place)) or place._replace(owners=()), key, value)
            for place, key, value in self._list_originals()
        ]
        return self.policy, self.is_stateful, entries, self.modifying_call_count

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        policy, is_stateful, entries, modifying_call_count = state
        StateDetector.__init__(self, policy)
        self.is_stateful |= is_stateful
        self.modifying_call_count = modifying_call_count
        indexes = {path: index for index, path in enumerate(self.reach.paths)}
        for location, key, value in entries:
            index = self.reach.add_place(location) if isinstance(location, Place) else indexes.get(location)
            if index is not None:
                self.original_values[index, key] = value
