"""Versioned files of plain data, written atomically."""

import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config as serialization_config

from torch_ami.formats import from_1, from_2

FORMAT = 3
_MIGRATIONS = {1: from_1.migrate, 2: from_2.migrate}  # each takes a file's content to the next version
type PathLike = str | os.PathLike[str]


def sync_directory(directory: Path) -> None:
    """Makes new and renamed entries of `directory` survive a power failure."""
    with suppress(OSError):  # Windows cannot open a directory, and some file systems cannot sync one
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_directory(directory: Path) -> None:
    """Creates `directory` and its parents if they are missing, and syncs the new entries."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_directory(path.parent)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. It keeps that one's mode, and links to it."""
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        make_directory(target.parent)
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        sync_directory(target.parent)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError):
            raise
        raise OSError(
            cause.errno, f"cannot save ({cause.strerror or cause}), and any older file is intact", str(path)
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write(path: PathLike, kind: str, content: dict[str, Any]) -> None:
    # `read` verifies the checksums. The patch applies to this thread only.
    with replacing(path) as file, serialization_config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        torch.save({"torch_ami": kind, "format": FORMAT, **content}, file)
        file.flush()
        # Found now, code in the state costs one save; found on loading, it would cost the run.
        if code := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise TypeError(
                f"cannot save this {kind}: a state_dict() or settings() holds {', '.join(sorted(code))}. "
                "Use tensors, Python numbers, strings, lists and dicts."
            )


def read(path: PathLike, kind: str) -> dict[str, Any]:
    if Path(path).expanduser().is_dir():
        raise ValueError(f"{path} is a folder, not a {kind} file such as result.policy.save(path) writes")
    with Path(path).expanduser().open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            has_checksums = any(entry.CRC for entry in archive.infolist())  # all 0 after set_crc32_options(False)
            if has_checksums and archive.testzip():  # torch.load does not verify them
                raise zipfile.BadZipFile("wrong checksum")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:  # a damaged header can raise nearly anything
            raise ValueError(f"{path} is truncated or damaged, or is not a torch_ami {kind}") from error
    if not isinstance(content, dict) or "torch_ami" not in content:
        raise ValueError(f"{path} is not a torch_ami {kind}")
    if content["torch_ami"] != kind:
        raise ValueError(f"{path} is a torch_ami {content['torch_ami']}, not a {kind}")
    if content["format"] > FORMAT:
        raise ValueError(
            f"{path} has format version {content['format']}, newer than this release's {FORMAT}. Upgrade torch_ami."
        )
    for version in range(content["format"], FORMAT):
        content = _MIGRATIONS[version](content)
    return content
