"""State and settings as plain data, so that files never hold code."""

import copy
import hashlib
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

ANY = "*"  # as a saved setting: every value matches it, and every setting under it
BY_PYTHON = "by_python"  # a group of settings under Python's version, since they rest on its bytecode


class Saved:
    """Gives `state_dict` and `load_state_dict` from `saved`, which maps each key in a file to an attribute.

    The keys are those of docs/formats.md. An attribute is a tensor, plain data, or has the two methods itself.
    """

    saved: ClassVar[dict[str, str]] = {}

    def state_dict(self) -> dict[str, Any]:
        parts = {key: getattr(self, attribute) for key, attribute in self.saved.items()}
        return {key: part.state_dict() if hasattr(part, "state_dict") else part for key, part in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, attribute in self.saved.items():
            part = getattr(self, attribute)
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(state[key])
            elif isinstance(part, Tensor):
                setattr(self, attribute, state[key].to(part.device, copy=True))
            else:
                setattr(self, attribute, copy.deepcopy(state[key]))

    def to(self, device: torch.device | str) -> Self:
        """Moves every tensor attribute, in place."""
        for name, part in list(vars(self).items()):
            if isinstance(part, Tensor | Saved | torch.nn.Module):
                setattr(self, name, part.to(device))
        return self


def settings_of(part: Any) -> dict[str, Any]:
    """What a resumed run must keep: the type of `part`, and its `settings()` if it has any.

    The type is our own classes' `tag`. A user's class, even a subclass of ours, goes by its name.
    """
    kind = type(part)
    tag = vars(kind).get("tag") if kind.__module__.startswith("torch_ami.") else None
    return {"type": tag or kind.__name__, **(part.settings() if hasattr(part, "settings") else {})}


def code_name(code: Any) -> str:
    """Stands in settings for a function or an object of the user's."""
    return f"<{getattr(code, '__name__', type(code).__name__)}>"


def flat_settings(settings: Any, prefix: str = "") -> dict[str, str]:
    """Nested settings as {"learner.oracle.width": "64"}, with a digest for each tensor."""
    if isinstance(settings, dict):
        nested = (flat_settings(value, f"{prefix}.{key}" if prefix else key) for key, value in settings.items())
        return {name: text for part in nested for name, text in part.items()}
    if isinstance(settings, Tensor):
        digest = hashlib.sha256(np.ascontiguousarray(settings.numpy(force=True)).data).hexdigest()[:12]
        return {prefix: f"array{list(settings.shape)} {digest}"}
    return {prefix: repr(settings)}


def changed_settings(was: dict[str, str], now: dict[str, str]) -> list[str]:
    """The names that differ between two sets of flat settings.

    A missing setting counts as None, so a release can add one without refusing older files.
    One under BY_PYTHON is compared only if both sets have it.
    """
    open_groups = tuple(f"{name}." for name, text in was.items() if text == ANY)
    unpaired = {name for name in was.keys() ^ now.keys() if f".{BY_PYTHON}." in name}
    names = [name for name in was | now if not name.startswith(open_groups) and name not in unpaired]
    return [name for name in names if was.get(name, "None") not in (ANY, now.get(name, "None"))]
