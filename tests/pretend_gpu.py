"""A GPU for machines that have none. It computes on the CPU, and refuses what CUDA would for a tensor's place.

It shows nothing of CUDA's kernels, rounding or speed, and cannot follow tensors through `torch.vmap`.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_INDEXING = ("__getitem__", "__setitem__")  # whose indexes may be on the CPU
_ACROSS = ("copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type")


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def tensors_in(thing):
    if isinstance(thing, list | tuple):
        return [tensor for part in thing for tensor in tensors_in(part)]
    return [thing] if isinstance(thing, Tensor) else []


def put_there(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_on_gpu = True
    return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.place = CPU if torch.device(device) == CPU else GPU
        return self

    def __init__(self, device="cpu"):
        pass


class PretendGPU(TorchFunctionMode):
    """Inside it, "cuda" is a mark on a tensor's storage."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        name = function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
        tensors = tensors_in([arguments, list(options.values())])
        there = [is_there(tensor) for tensor in tensors]
        if name in ("device", "is_cpu", "is_cuda") and tensors:
            return {"device": GPU if there[0] else CPU, "is_cpu": not there[0], "is_cuda": there[0]}[name]
        if name in ("to", "cpu"):
            return _moved(arguments[0], *(arguments[1:] if name == "to" else [CPU]), **options)
        if name in ("numpy", "__array__") and there[0]:
            if not options.get("force"):
                raise TypeError("a tensor on the GPU is no NumPy array")
            return function(*arguments, **options).copy()
        if options.get("device") is not None:
            goes_there, options["device"] = torch.device(options["device"]).type == "cuda", CPU
            result = function(*arguments, **options)
            result = result.clone() if name == "as_tensor" and goes_there != any(there) else result
        else:
            goes_there = _check_places(name, arguments, tensors, there)
            result = function(*arguments, **options)
        if options.get("generator") is not None and (getattr(options["generator"], "place", CPU) == GPU) != goes_there:
            raise RuntimeError(f"{name} was given a generator of another device")
        return put_there(result) if goes_there else result


@contextmanager
def pretending():
    with PretendGPU(), patch("torch.Generator", Generator):
        yield


def _moved(tensor, *arguments, copy=False, **options):
    source = target = is_there(tensor)
    dtype = tensor.dtype
    for wish in (*arguments, *options.values()):
        if isinstance(wish, Tensor):
            target, dtype = is_there(wish), wish.dtype
        elif isinstance(wish, torch.dtype):
            dtype = wish
        elif isinstance(wish, str | torch.device):
            target = torch.device(wish).type == "cuda"
    result = tensor.to(dtype, copy=copy or source != target)
    return put_there(result) if target else result


def _check_places(name, arguments, tensors, there):
    """Whether the result is on the GPU. A 0-d tensor on the CPU may stand for a number."""
    if name in _ACROSS or name == "data":
        return there[0]
    if name in _INDEXING and not there[0] and any(map(is_there, tensors_in(arguments[1]))):
        raise RuntimeError("a tensor on the CPU was indexed from the GPU")
    if name in _INDEXING:
        is_masked = name == "__setitem__" and tensors_in(arguments[1])  # anything else is a copy
        tensors = tensors_in([arguments[0], arguments[2]]) if is_masked else tensors[:1]
    if name in ("tensor", "new_tensor"):
        return name == "new_tensor" and there[0]
    places = {is_there(tensor) for tensor in tensors if tensor.ndim or is_there(tensor)}
    if len(places) > 1:
        raise RuntimeError(f"{name} was given tensors on the GPU and on the CPU")
    return True in places
