"""Stateful policies that run on the user's own object, with the episode's state variables swapped in."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_ami.core.places import ATOMS, NOWHERE, Place
from torch_ami.core.reach import Changes, Path, Reach
from torch_ami.policies.adapters.base import Arguments, Handover, Usage
from torch_ami.policies.adapters.clock import CHECKED_CALL_COUNT, check_clock_independence
from torch_ami.policies.adapters.detection import WARMUP_CALL_COUNT, is_check_due
from torch_ami.policies.adapters.opaque import find_opaque_objects, find_opaque_owners
from torch_ami.policies.adapters.probes import check_repeatable, copy_action, undo_effects
from torch_ami.policies.adapters.target import (
    build_function,
    build_reach,
    find_resettables,
    get_owner,
    has_reset,
    record_starting_output,
    reset_object,
)
from torch_ami.policies.adapters.variables import UNTRACKED, Record, Variable, find_variables, get_record

type Address = tuple[Path, Any]  # of a variable, valid in a copy of the policy too
_MAX_TRACKED_SIZE = 4096  # items of a container that no warmup call has modified


class SwappedState:
    """Identifies one episode. Its values are stored in the variables."""

    def __init__(self, policy: SwappedPolicy, usage: Usage) -> None:
        self.policy = policy
        self.usage = usage
        self.is_new = True

    def __getstate__(self) -> tuple[Any, ...]:
        return self.policy, self.usage, self.is_new, self.policy.export_values(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.policy, self.usage, self.is_new, values = state
        self.policy.import_values(self, values)


class SwappedPolicy:
    """Writes the episode's state variables into the user's objects before each call.

    After a simulated call the previous values are restored. After a live call the episode's values stay, so that the
    user can read and write them.

    Args:
        policy: the user's callable.
        is_self_contained: whether only its own attributes can be state. Other modified data is then shared.
    """

    def __init__(self, policy: Any, is_self_contained: bool) -> None:
        self.policy = policy
        self.is_self_contained = is_self_contained
        self.function = build_function(policy)
        self._owner = get_owner(policy)
        self._has_reset = has_reset(self._owner)
        self.record = get_record(self._owner)
        self._call_count = 0
        self._records: list[tuple[Place, Record]] = []
        self._resettables: dict[int, Any] = {}  # by id: the objects with `reset()` that its calls have modified
        self._scan_policy()
        self.opaque_objects = find_opaque_objects(self._reach)
        self._has_unresettable_objects = bool(self.opaque_objects) and not (
            self._has_reset or find_opaque_owners(self._reach)
        )

    def get_initial_state(self, usage: Usage) -> SwappedState:
        return SwappedState(self, usage)

    def reset_state(self, state: SwappedState, arguments: Arguments, handover: Handover | None) -> SwappedState:
        with self.record.lock:
            if state.usage.is_live and (state.is_new or not self._has_reset):
                self._scan_policy()  # the user may have replaced an object
                for instance in self._reach.objects:
                    record_starting_output(instance)
            if not self._has_reset:
                self._discover_resettables(arguments)
            with self._activate_state(state):
                for variable in () if self._has_reset else self._get_variables():
                    if not variable.is_resettable:
                        variable.write_value(variable.initial_value)
                for instance in [self._owner] if self._has_reset else list(self._resettables.values()):
                    reset_object(instance)
                if handover is not None:
                    self._owner.take_over(*handover)
        return state

    def select_action(self, state: SwappedState, arguments: Arguments) -> tuple[Any, SwappedState]:
        with self.record.lock:
            self._call_count += 1
            if self._call_count == WARMUP_CALL_COUNT:
                self._drop_untracked_places()
            with self._activate_state(state):
                if self._has_unresettable_objects and state.usage.episode_count > 1 and is_check_due(self._call_count):
                    check_repeatable(self.function, arguments, self._reach)
                if self._call_count <= CHECKED_CALL_COUNT and not self.opaque_objects:
                    check_clock_independence(self.function, arguments, self._reach)
                return copy_action(self.function(*arguments)), state

    def adopt_values(self, state: SwappedState, reach: Reach, values: Changes) -> None:
        """Makes `values`, which are indexed by the places of `reach`, the values of the new `state`."""
        with self.record.lock:
            self._scan_policy()
            with self._activate_state(state):
                reach.write(values)

    def _discover_resettables(self, arguments: Arguments) -> None:
        """Adds the objects with `reset()` that a call modifies. They are reset as if they had been passed directly."""
        reach = self._reach
        if self.opaque_objects:  # the effect of a probe on those could be neither seen nor undone
            found = find_resettables(reach.owners.values())
        elif any(map(has_reset, reach.objects)):
            before = reach.read()
            with undo_effects(reach):
                self.function(*copy.deepcopy(arguments))
                found = find_resettables(reach.places[index].owners for index, _ in reach.changes(before))
        else:
            return
        self._resettables |= {id(instance): instance for instance in found}

    @contextmanager
    def _activate_state(self, state: SwappedState) -> Iterator[None]:
        """Runs the block with the values of `state` in the user's objects, and records what it modifies."""
        variables = self._get_variables()
        if self._can_skip_tracking(state, variables):
            self._is_scan_stale = True
            for variable in variables:
                variable.last_value = UNTRACKED
            yield
            return
        current_values = {variable: variable.read_value() for variable in variables}
        for variable, value in current_values.items():
            if variable.accept_user_write(value) and variable.is_reference and not isinstance(value, ATOMS):
                self._is_scan_stale = True
        if self._is_scan_stale:
            self._scan_policy()
            current_values = {variable: variable.read_value() for variable in self._get_variables()}
        for variable, value in current_values.items():
            if variable.holder is not state:
                variable.write_value(_get_value(variable, state, value))
        state.is_new = False
        before = self._reach.read()
        try:
            yield
        finally:
            for (index, key), value in self._reach.values_in(before, self._reach.changes(before)).items():
                if self._records[index][1].variables.get(key) not in current_values:
                    current_values[self._register_variable(index, key, value)] = value
            for variable, value in current_values.items():
                _store_value(variable, state, value)

    def _can_skip_tracking(self, state: SwappedState, variables: list[Variable]) -> bool:
        """Returns whether `state` is the only user of an object that restores its initial state with `reset()`."""
        if not (self._has_reset and variables and self._call_count > WARMUP_CALL_COUNT):
            return False
        return all(variable.holder is state and not variable.saved_values for variable in variables)

    def _register_variable(self, index: int, key: Any, initial_value: Any) -> Variable:
        place, record = self._records[index]
        resettables = [self._owner] if self._has_reset else find_resettables([place.owners])
        self._resettables |= {id(instance): instance for instance in resettables}
        if key not in record.variables:
            record.variables[key] = Variable(place, key, initial_value)
        variable = record.variables[key]
        if variable.is_resettable and not resettables:
            variable.is_resettable = False
            record.retain(place._replace(owners=(self._owner, *place.owners)))
        return variable

    def _find_own_variables(self, place: Place, record: Record) -> list[Variable]:
        """Leaves out the variables of controllers that it can reach but never calls, as in a shared list."""
        variables = find_variables(place, record)
        if self._has_reset or any(id(owner) in self._resettables for owner in place.owners):
            return variables
        return [variable for variable in variables if not variable.is_resettable]

    def _get_variables(self) -> list[Variable]:
        pairs = [(place, record) for place, record in self._records if record.variables]
        return [variable for pair in pairs for variable in self._find_own_variables(*pair)]

    def _get_addresses(self) -> dict[Address, Variable]:
        pairs = zip(self._reach.paths, self._records, strict=True)
        return {(path, variable.key): variable for path, pair in pairs for variable in self._find_own_variables(*pair)}

    def _scan_policy(self) -> None:
        """Rebuilds the object graph, including the initial values that the user's objects do not currently hold."""
        previous_records = self._records  # the registry is weak, so this keeps them during the scan
        self._set_reach(build_reach(self.policy))
        detached = {
            address: variable.initial_value
            for address, variable in self._get_addresses().items()
            if variable.is_reference and not isinstance(variable.initial_value, ATOMS)
        }
        if detached:
            self._set_reach(build_reach(self.policy, detached))
        del previous_records
        self._resettables = {key: value for key, value in self._resettables.items() if key in self._reach.owners}
        self._is_scan_stale = False
        if self._call_count >= WARMUP_CALL_COUNT:
            self._drop_untracked_places()

    def _set_reach(self, reach: Reach) -> None:
        for index in reach.shared_indexes if self.is_self_contained else ():
            reach.places[index] = NOWHERE
        self._reach = reach
        self._records = [(place, get_record(place.thing)) for place in reach.places]

    def _drop_untracked_places(self) -> None:
        modified = {index for index, (_, record) in enumerate(self._records) if record.variables}
        self._reach.forget_large(modified, _MAX_TRACKED_SIZE)

    def export_values(self, state: SwappedState) -> dict[Address, Any]:
        with self.record.lock:
            self._scan_policy()
            values = {}
            for address, variable in self._get_addresses().items():
                variable.accept_user_write(value := variable.read_value())
                values[address] = _get_value(variable, state, value)
            return values

    def import_values(self, state: SwappedState, values: dict[Address, Any]) -> None:
        with self.record.lock:
            for address, variable in self._get_addresses().items():
                if address in values:
                    variable.saved_values[state] = values[address]

    def __getstate__(self) -> tuple[Any, ...]:
        with self.record.lock:
            self._scan_policy()
            initial_values = {}
            for address, variable in self._get_addresses().items():
                variable.accept_user_write(value := variable.read_value())
                initial_values[address] = value if variable.is_resettable else variable.initial_value
        return (self.policy, self.is_self_contained), initial_values

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arguments, initial_values = state
        SwappedPolicy.__init__(self, *arguments)
        for _ in range(2):  # the second pass finds the variables inside initial values
            indexes = {path: index for index, path in enumerate(self._reach.paths)}
            for (path, key), value in initial_values.items():
                if path in indexes:
                    self._register_variable(indexes[path], key, value)
            self._scan_policy()


def _get_value(variable: Variable, state: SwappedState, current_value: Any) -> Any:
    """Returns the value of `variable` in `state`, given the `current_value` in the user's object."""
    if variable.holder is state:
        return current_value
    if state in variable.saved_values:
        return variable.saved_values[state]
    # What reset() does not clear carries over to a new episode, unless two episodes would then share an object.
    is_shareable = not variable.is_reference or isinstance(current_value, ATOMS)
    if state.is_new and variable.is_resettable and (is_shareable or (state.usage.is_live and not variable.holder)):
        return current_value
    return variable.initial_value


def _store_value(variable: Variable, state: SwappedState, previous_value: Any) -> None:
    """Records the value after a call by `state`. The user's object held `previous_value` before the call."""
    if not state.usage.is_live:
        variable.saved_values[state] = variable.read_value()
        variable.write_value(previous_value)
        variable.last_value = previous_value
        return
    if variable.holder not in (None, state):
        variable.saved_values[variable.holder] = previous_value
    variable.set_holder(state)
