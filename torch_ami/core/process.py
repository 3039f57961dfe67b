"""Isolates a run from the process's state: torch's settings, the global random generators and Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from torch_ami.core.generators import GENERATORS, is_seedable
from torch_ami.core.seeding import (
    SeedScope,
    borrow_global_generators,
    derive_seed,
    reseed,
    same_noise_afterwards,
    seed_globals,
)

__all__ = [
    "GENERATORS",
    "borrowed",
    "derive_seed",
    "is_seedable",
    "repeatable",
    "reseed",
    "same_noise_afterwards",
    "seed_globals",
    "uninterrupted",
    "use_torch_defaults",
]


@contextmanager
def _suspend_torch_modes() -> Iterator[None]:
    """Suspends inference mode, autocast and the default device, which are all thread-local. It keeps the grad mode."""
    is_grad_enabled = torch.is_grad_enabled()
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
        stack.enter_context(torch._C._DisableAutocast())
        # `with torch.device("cpu")` is no substitute: under it, `torch.as_tensor` moves GPU tensors to the CPU.
        modes = _get_current_function_mode_stack()
        stack.callback(_replace_function_modes, modes)
        _replace_function_modes([mode for mode in modes if not isinstance(mode, DeviceContext)])
        yield


def _replace_function_modes(modes: list[torch.overrides.TorchFunctionMode]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def use_torch_defaults[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorates an entry point to run without the caller's inference mode, autocast and default device.

    If none of them is active, the overhead is under a microsecond.
    """

    @wraps(function)
    def call_with_defaults(*args: P.args, **kwargs: P.kwargs) -> R:
        has_modes = torch._C._len_torch_function_stack() or torch._C._is_any_autocast_enabled()
        if not has_modes and not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with _suspend_torch_modes():
            return function(*args, **kwargs)

    return call_with_defaults


@contextmanager
def borrowed(threads: int = 1, scope: SeedScope | None = None) -> Iterator[None]:
    """Runs the block with torch's default modes, gradients enabled, and `threads` torch threads.

    Without a `scope`, the block may seed the global generators, as `borrow_global_generators` describes.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with _suspend_torch_modes(), torch.enable_grad(), scope or borrow_global_generators():
            yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Enables deterministic algorithms off the CPU, where rounding otherwise differs from run to run."""
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    from torch._inductor import config  # slow to import

    warn_only, inductor_setting = torch.is_deterministic_algorithms_warn_only_enabled(), config.deterministic
    torch.use_deterministic_algorithms(True, warn_only=True)  # a user's operator may have no deterministic kernel
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False, warn_only=warn_only)
        config.deterministic = inductor_setting  # which `use_deterministic_algorithms` overwrites


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back one Ctrl-C until the block ends. A second one goes through."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        previous(signal.SIGINT, None)
