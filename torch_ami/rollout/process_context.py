"""The part of the trainer's process state that a worker must share for its environments to behave the same."""

import os
import sys
from typing import NamedTuple, Self

import torch


class ProcessContext(NamedTuple):
    """Workers descend from a fork server or a Ray node, which has the state from when it was started."""

    variables: dict[str, str]
    working_directory: str
    import_paths: list[str]
    default_dtype: torch.dtype

    @classmethod
    def capture(cls) -> Self:
        return cls(dict(os.environ), os.getcwd(), list(sys.path), torch.get_default_dtype())

    def apply(self) -> None:
        """Replaces the current process's state."""
        for name in os.environ.keys() - self.variables.keys():
            del os.environ[name]
        os.environ.update(self.variables.items() - os.environ.items())
        os.chdir(self.working_directory)
        sys.path[:] = self.import_paths
        torch.set_default_dtype(self.default_dtype)
