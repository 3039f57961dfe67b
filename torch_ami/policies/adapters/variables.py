"""State variables: the locations in users' objects that calls of a stateful policy modify.

All other locations are settings. They are never written, so a change by the user applies to every episode.
The registry is process-wide because several policies, such as a trained and a loaded one, may wrap one controller.
"""

import threading
import weakref
from contextlib import suppress
from typing import Any

from torch_ami.core.places import MISSING, Place, holds_references, read_entry, same, same_content, write_place

UNTRACKED = object()  # in `Variable.last_value`: calls have run since the value was last read


class Variable:
    """One location, with a value for each episode state.

    Attributes:
        initial_value: the value before the first call, or the last one that the user wrote.
        is_resettable: whether every policy that modifies it does so through an object with `reset()`.
        saved_values: the values of the episode states other than `holder`.
        last_value: the value after the last call. A different current value was written by the user.
    """

    def __init__(self, place: Place, key: Any, initial_value: Any) -> None:
        self.place = Place(place.thing, place.names, ())  # without the owners, which it must not keep alive
        self.key = key
        self.is_reference = holds_references(place)
        self.initial_value = initial_value
        self.is_resettable = True
        self.saved_values: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.last_value = self.read_value()
        self._holder: weakref.ref[Any] | None = None

    @property
    def holder(self) -> Any:
        """The live episode state whose value the user's object holds, or None."""
        return self._holder and self._holder()

    @property
    def is_live(self) -> bool:
        """Whether a live episode has ever left its value in the user's object."""
        return self._holder is not None

    def read_value(self) -> Any:
        return read_entry(self.place, self.key)

    def write_value(self, value: Any) -> None:
        if value is not MISSING or self.read_value() is not MISSING:
            write_place(self.place, self.key, value)

    def set_holder(self, state: Any) -> None:
        self._holder = weakref.ref(state)
        self.saved_values.pop(state, None)
        self.last_value = self.read_value()

    def accept_user_write(self, value: Any) -> bool:
        """If the user wrote the current `value`, makes it the value of every episode and returns True."""
        if self.last_value is UNTRACKED:
            return False
        if (
            same(self.last_value, value)
            if self.is_reference
            else same_content(self.place.thing, self.last_value, value)
        ):
            return False
        self.initial_value = self.last_value = value
        self.saved_values.clear()
        return True


class Record:
    """What all adapters share about one object of the user's.

    Attributes:
        variables: its state variables by key.
        lock: serializes calls across threads, if it is a policy.
        last_state: a token of the episode state that last used it, if it is opaque.
    """

    def __init__(self) -> None:
        self.variables: dict[Any, Variable] = {}
        self.lock = threading.RLock()
        self.last_state: object = None

    def retain(self, place: Place) -> None:
        """Keeps this record as long as an owner of `place` exists, so that later adapters find the initial values."""
        for owner in place.owners:
            if owner is not place.thing or isinstance(owner, type):  # the record keeps `place.thing` alive
                with suppress(TypeError):  # it does not support weak references
                    weakref.finalize(owner, id, self)  # the finalizer holds its argument


_records: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_registry_lock = threading.Lock()


def get_record(instance: Any) -> Record:
    """Returns the record of `instance`, and creates it if needed. The caller must keep `instance` alive."""
    with _registry_lock:
        return _records.setdefault(id(instance), Record())


def find_variables(place: Place, record: Record | None = None) -> list[Variable]:
    """Returns the state variables in `place`. Passing its `record` saves a lookup."""
    record = record or _records.get(id(place.thing))
    if record is None:
        return []
    return [variable for key, variable in record.variables.items() if place.names is None or key in place.names]
