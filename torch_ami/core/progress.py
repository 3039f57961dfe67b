"""The progress bar."""

from contextlib import suppress
from typing import Any

from tqdm.auto import tqdm


class Bar(tqdm):
    monitor_interval = 0  # no thread that outlives the run

    def display(self, *args: Any, **kwargs: Any) -> Any:
        with suppress(OSError):  # stderr may be redirected to a file on a full disk
            return super().display(*args, **kwargs)

    def close(self) -> None:
        with suppress(OSError):
            super().close()
