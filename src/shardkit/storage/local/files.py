"""The operating system's files and folders, and its errors as messages that say what to do."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shardkit.errors import NotFound, StorageError
from shardkit.storage.traffic import Traffic

ABSENT = (FileNotFoundError, NotADirectoryError)


def as_storage_error(error: OSError, path: str) -> StorageError:
    if isinstance(error, ABSENT):
        return NotFound(f"{path} does not exist.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageError(
            f"The disk is full while writing {path}. Free some space and run the same command "
            "again: finished work is kept."
        )
    return StorageError(f"Cannot use {path}: {error.strerror or error}.")


@contextmanager
def storage_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise as_storage_error(error, path) from error


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # SMB and some FUSE mounts cannot
            raise
    finally:
        os.close(descriptor)


def make_folder(path: str) -> None:
    """Create a folder and its parents so that they survive a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_folder(parent)
        os.makedirs(path, exist_ok=True)
        sync_folder(parent)


class OpenFile:
    """Closes when its last user drops it, so a cache can evict it while a thread still reads."""

    descriptor = -1

    def __init__(self, path: str, traffic: Traffic | None) -> None:
        self.path, self._traffic = path, traffic
        with storage_errors(path):
            self.descriptor = os.open(path, os.O_RDONLY)

    def read(self, start: int, length: int) -> bytes:
        try:
            data = os.pread(self.descriptor, length, start)
            while len(data) < length and (
                more := os.pread(self.descriptor, length - len(data), start + len(data))
            ):
                data += more
        except OSError as error:
            raise as_storage_error(error, self.path) from error
        if self._traffic:
            self._traffic.add(bytes=len(data), requests=1)
        return data

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class MeteredFile(io.FileIO):
    """Counts the reads that a BufferedReader makes of it."""

    def __init__(self, path: str, traffic: Traffic) -> None:
        super().__init__(path)
        self._traffic = traffic

    def readinto(self, buffer: Any) -> int:
        self._traffic.add(bytes=(count := super().readinto(buffer) or 0), requests=1)
        return count

    def readall(self) -> bytes:
        self._traffic.add(bytes=len(data := super().readall()), requests=1)
        return data
