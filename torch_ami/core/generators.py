"""Operations on random generators, and detection of the global generators that other threads draw from."""

import pickle
import random
import threading
import time
from typing import Any, NamedTuple

import numpy as np
import torch

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_PROBE_SECONDS = 0.1


def is_seedable(value: Any) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def list_global_generators() -> list[Any]:
    """The modules `random` and `numpy.random` represent their own global generators."""
    cuda_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [random, np.random, torch.default_generator, *cuda_generators]


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state() if hasattr(generator, "manual_seed") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def serialize_state(state: Any) -> bytes:
    """Returns bytes that are equal for equal results of `get_state`."""
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


class _Probe(NamedTuple):
    threads: set[threading.Thread]
    states: list[bytes]  # of the global generators, when the probe ended
    shared: list[Any]


_last_probe = _Probe(set(), [], [])


def find_shared_generators(use_cache: bool = False) -> list[Any]:
    """Returns the global generators whose state changes while this thread sleeps for `_PROBE_SECONDS`.

    It does not sleep if there is no other thread, or if no thread has started and no generator has advanced since
    a probe that found none. With `use_cache`, it sleeps only if a thread has started since the last probe.
    """
    global _last_probe
    if threading.active_count() == 1:
        return []
    threads, generators, last = set(threading.enumerate()), list_global_generators(), _last_probe
    before = [serialize_state(get_state(generator)) for generator in generators]
    if threads <= last.threads and (use_cache or (before == last.states and not last.shared)):
        return last.shared
    time.sleep(_PROBE_SECONDS)
    after = [serialize_state(get_state(generator)) for generator in generators]
    shared = [generator for generator, old, new in zip(generators, before, after, strict=True) if old != new]
    _last_probe = _Probe(threads, after, shared)
    return shared
