"""All the mutable data that a user's object can reach, so that a change to it can be seen and undone."""

import copy
import dis
import functools
import io
import logging
import operator
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from torch_ami.core.places import (
    ATOMS,
    MISSING,
    NOWHERE,
    Place,
    get_identity,
    has_entries,
    read_place,
    same,
    same_content,
    size_of,
    write_place,
)
from torch_ami.core.process import GENERATORS, is_seedable, reseed

_NOT_ENTERED = (
    types.ModuleType,
    logging.Logger,
    torch.optim.Optimizer,
    io.IOBase,
    *GENERATORS,
)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_OBJECTS = 5000  # a controller's state is near it, and far smaller
_MOST_ITEMS = 1000  # of a collection, that are entered: a longer one is data or a log
_LARGEST_ARRAY = 2**20  # numbers: a larger one is data or weights

type Path = tuple[Any, ...]  # the labels of the edges from the root. It is the same in a copy of the root
type State = list[Any]  # a value for each place of a `Reach`
type Changes = dict[tuple[int, Any], Any]  # values by a place's number, and an entry of it or None


class Reach:
    """Follows attributes and items, and in the user's own code, closures, globals and class attributes.

    State inside compiled objects and other processes is out of its sight. It stops at instances of `outside`.
    The values of `extra_roots` are followed too, with their keys as paths.
    """

    def __init__(self, root: Any, outside: tuple[type, ...] = (), extra_roots: Mapping[Any, Any] | None = None) -> None:
        self.places: list[Place] = []
        self.paths: list[Path] = []  # one for each place
        self.objects: list[Any] = []
        self.owners: dict[int, tuple[Any, ...]] = {}  # by an object's id: its holders from the outermost, and itself
        self.held: list[Any] = []  # the objects that the root holds as data
        self.shared: list[Any] = []  # the objects that only its code reaches, which a deep copy would share
        self.shared_indexes: set[int] = set()  # of the places that a deep copy would share
        self.is_entangled = False  # whether its code reaches the root itself, as it would from a copy too
        self._outside = outside
        self._root_owner = getattr(root, "__self__", root)
        self._visit(root, ())
        for key, extra_root in (extra_roots or {}).items():
            self._visit(extra_root, (key,))
        self.generators = [thing for thing in self.objects if is_seedable(thing)]

    def _visit(self, root: Any, root_path: Path) -> None:
        """Adds the objects and places that `root` reaches, in breadth-first order."""
        pending: deque[tuple[Any, tuple[Any, ...], bool, Path]] = deque([(root, (), False, root_path)])
        while pending and len(self.objects) < _MOST_OBJECTS:
            thing, owners, through_code, path = pending.popleft()
            self.is_entangled |= through_code and thing is self._root_owner
            if isinstance(thing, ATOMS) or id(thing) in self.owners or isinstance(thing, self._outside):
                continue
            self.owners[id(thing)] = owners = (*owners, thing)
            self.objects.append(thing)
            (self.shared if through_code else self.held).append(thing)
            if isinstance(thing, types.FunctionType | type):
                children, owners, through_code = list(self._enter_code(thing)), (), True
            else:
                children = [] if isinstance(thing, _NOT_ENTERED) else list(self._enter_data(thing, owners))
            labels = _get_labels(thing, len(children))
            pending.extend(
                (child, owners, through_code, (*path, label)) for label, child in zip(labels, children, strict=True)
            )
            for offset, index in enumerate(range(len(self.paths), len(self.places))):
                self.paths.append((*path, offset))
                if through_code:
                    self.shared_indexes.add(index)

    def _enter_code(self, code: Any) -> Iterator[Any]:
        if not _is_users(code):
            return
        if isinstance(code, type):
            names = tuple(name for name in sorted(vars(code)) if not name.startswith(("__", "_abc_")))
            if data := tuple(name for name in names if isinstance(vars(code)[name], ATOMS)):
                self.places.append(Place(code, data, (code,)))
            yield from (vars(code).get(name) for name in (*names, "__call__"))
            yield from code.__bases__
            return
        read, rebound, rebound_cells, attributes = _names_used(code.__code__)
        enclosed = [read_place(Place(cell, None, ())) for cell in code.__closure__ or ()]
        for value in (*enclosed, *map(code.__globals__.get, read)):
            if isinstance(value, types.ModuleType):
                yield from self._enter_module(value, attributes)
            elif value is not MISSING:
                yield value
        cells = zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
        self.places += [Place(cell, None, (code,)) for name, cell in cells if name in rebound_cells]
        if rebound:
            self.places.append(Place(code.__globals__, tuple(rebound), (code,)))
        yield from (code.__defaults__, code.__kwdefaults__, vars(code) or None)

    def _enter_module(self, module: types.ModuleType, names: list[str]) -> Iterator[Any]:
        """Only the attributes that some code names."""
        if not _is_users(module) or not (own := tuple(name for name in names if name in vars(module))):
            return
        self.places.append(Place(vars(module), own, (module,)))
        for name in own:
            if isinstance(part := vars(module)[name], types.ModuleType):
                yield from self._enter_module(part, [other for other in names if other != name])
            else:
                yield part

    def _enter_data(self, thing: Any, owners: tuple[Any, ...]) -> Iterator[Any]:
        if isinstance(thing, np.ndarray) and thing.dtype == object:
            yield from thing.flat[:_MOST_ITEMS]
        elif isinstance(thing, np.ndarray | Tensor):
            is_weight = isinstance(thing, nn.Parameter) and thing.requires_grad
            if not is_weight and not getattr(thing, "is_sparse", False) and size_of(thing) <= _LARGEST_ARRAY:
                self.places.append(Place(thing, None, owners))
        elif isinstance(thing, gym.Space):
            yield from (thing.np_random, getattr(thing, "spaces", None))
        elif isinstance(thing, dict | list | set | deque | tuple):
            if not isinstance(thing, tuple):
                self.places.append(Place(thing, None, owners))
            if len(thing) <= _MOST_ITEMS:
                yield from thing.values() if isinstance(thing, dict) else thing
        elif isinstance(thing, types.MethodType):
            yield from (thing.__self__, thing.__func__)
        elif isinstance(thing, types.BuiltinMethodType | types.MethodWrapperType):
            if isinstance(thing.__self__, Iterator):  # such as `generator.send`
                yield thing.__self__
        elif isinstance(thing, functools.partial):
            yield from (thing.func, thing.args, thing.keywords)
        else:
            if slots := get_slot_names(type(thing)):
                self.places.append(Place(thing, slots, owners))
            yield from (getattr(thing, name, None) for name in slots)
            yield from (_attributes(thing), type(thing))

    def find_indexes(self) -> dict[tuple[int, Any], int]:
        """Returns the index of each place by `get_identity`."""
        return {get_identity(place): index for index, place in enumerate(self.places)}

    def add_place(self, place: Place) -> int:
        """Appends a place that the root does not currently reach, and returns its index."""
        self.places.append(place)
        self.paths.append(())
        return len(self.places) - 1

    def forget_large(self, kept_indexes: Container[int], max_size: int) -> None:
        """Stops reading places with over `max_size` items, except `kept_indexes`: they are expensive to compare."""
        for number, place in enumerate(self.places):
            if number not in kept_indexes and place.names is None and size_of(place.thing) > max_size:
                self.places[number] = NOWHERE

    def read(self) -> State:
        return [read_place(place) for place in self.places]

    def changes(self, before: State) -> Changes:
        """What differs now from `before`: the new values."""
        found: Changes = {}
        for number, (place, old) in enumerate(zip(self.places, before, strict=True)):
            if place is NOWHERE:
                continue
            new = read_place(place)
            if has_entries(place):
                if old.keys() == new.keys() and all(map(operator.is_, old.values(), map(new.get, old), strict=True)):
                    continue
                keys = [key for key in old | new if not same(old.get(key, MISSING), new.get(key, MISSING))]
                found |= {(number, key): new.get(key, MISSING) for key in keys}
            elif not same_content(place.thing, old, new):
                found[number, None] = new
        return found

    def numbers(self) -> Changes:
        """Every number that an attribute, an entry or a variable holds."""
        found: Changes = {}
        for number, (place, value) in enumerate(zip(self.places, self.read(), strict=True)):
            entries = value.items() if has_entries(place) else [(None, value)]
            found |= {(number, key): entry for key, entry in entries if isinstance(entry, int | float)}
        return found

    def write(self, changes: Changes) -> None:
        for (number, key), value in changes.items():
            write_place(self.places[number], key, value)

    def values_in(self, state: State, changes: Changes) -> Changes:
        """What the places and entries of `changes` hold in `state`."""
        return {
            (number, key): state[number].get(key, MISSING) if has_entries(self.places[number]) else state[number]
            for number, key in changes
        }


def get_slot_names(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def _get_labels(parent: Any, child_count: int) -> list[Any]:
    """Returns a label for each child: its key in a dict, whose order may differ in a copy, or else its index."""
    if isinstance(parent, dict) and len(parent) == child_count:
        return [key if isinstance(key, str) else index for index, key in enumerate(parent)]
    return list(range(child_count))


def _is_users(code: Any) -> bool:
    """Not a library's, whose globals are no state of the user's and would lead everywhere."""
    name = code.__name__ if isinstance(code, types.ModuleType) else getattr(code, "__module__", "builtins") or ""
    if isinstance(code, types.FunctionType):
        file = code.__code__.co_filename
    else:
        file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name in sys.builtin_module_names or name.partition(".")[0] == "torch_ami":
        return False
    return not file.startswith((*_LIBRARIES, "<frozen"))


@functools.lru_cache(maxsize=1024)
def _names_used(code: types.CodeType) -> list[list[str]]:
    """In code and its inner functions: the globals that are read, the globals and cells rebound, the attributes."""
    kinds: dict[str, list[str]] = {"LOAD_GLOBAL": [], "STORE_GLOBAL": [], "STORE_DEREF": [], "names": [*code.co_names]}
    for instruction in dis.get_instructions(code):
        if instruction.opname in kinds:
            kinds[instruction.opname].append(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip(kinds.values(), _names_used(inner), strict=True):
                names += more
    return [list(dict.fromkeys(names)) for names in kinds.values()]


def _attributes(thing: Any) -> dict[str, Any] | None:
    """Without asking its `__getattr__`: a proxy's may do anything."""
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None


def deep_copy(thing: Any, kept: tuple[type, ...] = ()) -> Any:
    """With generators of its own, but sharing any instances of `kept`. Tensors are cut off from their graphs."""
    held = Reach(thing).held
    copies: dict[int, Any] = {
        id(part): part.detach().clone() for part in held if isinstance(part, Tensor) and not part.is_leaf
    }
    copies |= {id(part): part for part in held if isinstance(part, kept)}
    own = copy.deepcopy(thing, copies)
    for part in copies.values():
        if is_seedable(part):
            reseed(part)
    return own
