"""Seeds for users' code. A `SeedScope` decides which global generators a run may seed and restore."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ami.core.generators import (
    find_shared_generators,
    get_state,
    list_global_generators,
    seed_generator,
    serialize_state,
    set_state,
)

_scope_stack: ContextVar[tuple[SeedScope, ...]] = ContextVar("torch_ami_seed_scopes", default=())


def derive_seed(*keys: int) -> int:
    """A 32-bit seed. Neighbouring keys give unrelated streams."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


class SeedScope:
    """A run's private sequence of seeds. It is a reusable context manager that applies to the current thread.

    Args:
        owns_globals: whether `seed_globals` seeds the global generators.
        shared: global generators that another thread draws from. They are never seeded or restored.
    """

    def __init__(self, owns_globals: bool, shared: Sequence[Any] = ()) -> None:
        self.owns_globals = owns_globals
        self.shared = shared
        self.seed = 0
        self.seed_count = 0  # seeds that `reseed` has derived from `seed`

    def list_owned_generators(self) -> list[Any]:
        return [each for each in list_global_generators() if each not in self.shared] if self.owns_globals else []

    def __enter__(self) -> None:
        _scope_stack.set((*_scope_stack.get(), self))

    def __exit__(self, *error: object) -> None:
        _scope_stack.set(_scope_stack.get()[:-1])


def _get_active_scope() -> SeedScope | None:
    return stack[-1] if (stack := _scope_stack.get()) else None


@contextmanager
def borrow_global_generators() -> Iterator[None]:
    """Lets the block seed the global generators that no other thread draws from, and restores them afterwards.

    Within an enclosing `SeedScope`, that scope decides.
    """
    scope = _get_active_scope() or SeedScope(owns_globals=True, shared=find_shared_generators())
    with scope, preserve_generators(scope.list_owned_generators()):
        yield


def seed_globals(seed: int) -> None:
    """Seeds the active scope, and the global generators that it owns: all of them if no scope is active."""
    scope = _get_active_scope() or SeedScope(owns_globals=True)
    scope.seed, scope.seed_count = seed, 0
    for generator in scope.list_owned_generators():
        seed_generator(generator, seed)


def get_current_seed() -> int:
    """Returns the last argument of `seed_globals` in the active scope, or 0."""
    scope = _get_active_scope()
    return scope.seed if scope else 0


def reseed(generator: Any) -> None:
    """Seeds `generator` with the active scope's next seed, or without a scope from `numpy.random`.

    Copies of one generator would otherwise all give the same noise.
    """
    if scope := _get_active_scope():
        scope.seed_count += 1
        seed_generator(generator, derive_seed(scope.seed, scope.seed_count))
    else:
        seed_generator(generator, np.random.randint(2**31))


@contextmanager
def preserve_generators(generators: Iterable[Any]) -> Iterator[None]:
    """Restores the state of `generators`, and the active scope's position in its sequence of seeds."""
    scope = _get_active_scope() or SeedScope(owns_globals=False)
    position = scope.seed, scope.seed_count
    states = [(generator, get_state(generator)) for generator in generators]
    try:
        yield
    finally:
        scope.seed, scope.seed_count = position
        for generator, state in states:
            set_state(generator, state)


@contextmanager
def same_noise_afterwards(generators: Iterable[Any] = ()) -> Iterator[None]:
    """Undoes the block's draws from `generators`, and from the global generators that no other thread draws from."""
    scope = _get_active_scope()
    if scope and scope.owns_globals:
        with preserve_generators([*scope.list_owned_generators(), *generators]):
            yield
    else:
        with preserve_generators(generators), _undo_global_draws():
            yield


@contextmanager
def _undo_global_draws() -> Iterator[None]:
    """For short test calls outside a run that owns the global generators. One that did not advance is not set."""
    states = [(generator, get_state(generator)) for generator in list_global_generators()]
    try:
        yield
    finally:
        for generator, state in states:
            has_advanced = serialize_state(get_state(generator)) != serialize_state(state)
            if has_advanced and generator not in find_shared_generators(use_cache=True):
                set_state(generator, state)


class PrivateTorchGenerator(TorchDispatchMode):
    """Within it, this thread's CPU draws from torch's global generator come from a new one with `seed`.

    It is for initializing a user's network, since constructors such as `nn.Linear` take no generator.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in operator.tags and kwargs.get("generator") is None:
            device = kwargs.get("device") or next((each.device for each in args if torch.is_tensor(each)), "cpu")
            if torch.device(device).type == "cpu" and _accepts_generator(operator.overloadpacket, args):
                return operator.overloadpacket(*args, **kwargs | {"generator": self.generator})
        return operator(*args, **kwargs)


def _accepts_generator(packet: Any, args: Sequence[Any]) -> bool:
    """Whether an overload of the operator has a parameter `generator` that is not among the positional `args`."""
    schemas = (getattr(packet, name)._schema for name in packet.overloads())
    return any(parameter.name == "generator" for schema in schemas for parameter in schema.arguments[len(args) :])
