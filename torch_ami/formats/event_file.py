"""A TensorBoard event file that recovers from failed writes."""

import os
import re
import socket
import time
from pathlib import Path

PREFIX = "events.out.tfevents"


class EventFile:
    """Keeps all records in memory, and appends to a file in `directory` whatever that file lacks.

    The next `flush` therefore completes a partial write, and restores a deleted file. Memory grows with the
    logarithm of the episode count, as the dashboard's points do.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._content = bytearray()
        self._path: Path | None = None
        self._flushed_size = 0

    @property
    def has_pending_records(self) -> bool:
        return self._flushed_size < len(self._content)

    def write(self, record: bytes) -> None:
        self._content += record

    def flush(self) -> None:
        """Raises `OSError` if the file cannot be written."""
        if not self._content:
            return
        if self._path is None or not self._path.exists():
            self._path, self._flushed_size = self._choose_path(), 0
        with self._path.open("ab") as file:
            file.write(self._content[file.tell() :])
        self._flushed_size = len(self._content)

    def _choose_path(self) -> Path:
        """TensorBoard reads files in the order of their names, so the timestamp exceeds that of every existing file."""
        matches = (re.match(rf"{PREFIX}\.(\d+)", name) for name in os.listdir(self.directory))
        timestamp = max([int(time.time()), *(int(match[1]) + 1 for match in matches if match)])
        return self.directory / f"{PREFIX}.{timestamp:010}.{socket.gethostname()}.{os.getpid()}"
