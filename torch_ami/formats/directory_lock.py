"""An exclusive lock on a directory."""

import gc
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torch_ami.formats.files import make_directory


class DirectoryLock:
    """Excludes other instances in any process. Garbage collection and the end of the process release it too."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / ".lock"
        self._lock = FileLock(self.path, timeout=0, thread_local=False)
        self._file_status: os.stat_result | None = None

    @property
    def is_held(self) -> bool:
        """False if the lock file has been deleted since `try_acquire`: another instance could then lock a new one."""
        with suppress(OSError):
            return self._file_status is not None and os.path.samestat(self._file_status, self.path.stat())
        return False

    def try_acquire(self) -> bool:
        """Returns False if another instance holds the lock. Raises `OSError` if the lock file cannot be created."""
        self.release()
        make_directory(self.path.parent)
        try:
            self._lock.acquire()
        except Timeout:
            gc.collect()  # the holder may be unreachable, but in a reference cycle
            with suppress(Timeout):
                self._lock.acquire()
        if self._lock.is_locked:
            self._file_status = self.path.stat()
        return self._lock.is_locked

    def release(self) -> None:
        self._file_status = None
        self._lock.release(force=True)

    def is_held_elsewhere(self) -> bool:
        """For an instance that does not hold the lock. It creates no file."""
        try:
            with suppress(OSError):
                return self.path.exists() and not self.try_acquire()
            return False
        finally:
            self.release()
