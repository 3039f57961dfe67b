"""A digest that tells whether a resumed run has the same environment, without taking a step in it."""

import inspect
from typing import Any

from torch_ami.core.digest import described

_LIBRARY_PACKAGES = ("builtins", "typing", "gymnasium", "torch_ami")


def compute_fingerprint(env: Any) -> str:
    """Returns a digest of the attributes of a new `env`, and of the code and the constants of its own methods."""
    kinds = [kind for kind in type(env).__mro__ if kind.__module__.partition(".")[0] not in _LIBRARY_PACKAGES]
    members = [{name: member for name, member in vars(kind).items() if "__" not in name} for kind in kinds]
    functions = [member for own in members for member in own.values() if inspect.isfunction(member)]
    constants = [
        value
        for function in functions
        for value in map(function.__globals__.get, function.__code__.co_names)
        if not callable(value)
    ]
    return described([getattr(env, "__dict__", None), members, constants], with_code=True)
