"""How `unpack` writes files named by keys: never outside its folder, never over another file."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal

import xxhash

from shardkit.errors import Conflict, StorageError
from shardkit.storage import Access, Store, is_remote, open_store, unescape_name

Result = Literal["written", "present", "blocked"]
Put = Callable[[str, bytes], Result]

_NAME_BYTES = 255
_ESCAPED_PARTS = {"": "%2F", ".": "%2E", "..": "%2E%2E"}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL  # O_EXCL also refuses to follow a link
# Something else has the name, or this file system takes no such name.
_BLOCKED = (errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)


def safe_name(key: str) -> str:
    """Return a relative path that stays in its folder. An ordinary key is unchanged."""
    return "/".join(map(_safe_part, key.replace("\0", "%00").split("/")))


def _safe_part(part: str) -> str:
    if len(raw := unescape_name(part)) <= _NAME_BYTES:
        return _ESCAPED_PARTS.get(part, part)
    return f"{part[:45]}~{xxhash.xxh3_64_hexdigest(raw)}~{part[-10:]}"


@contextmanager
def folder_writer(folder: str, access: Access) -> Iterator[Put]:
    """Yield `put(safe name, data)`. A file that holds these bytes already is "present"."""
    if is_remote(folder):
        yield partial(_put_object, open_store(folder, access))
        return
    try:
        os.makedirs(folder, exist_ok=True)
        root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise StorageError(f"Cannot use {folder} as a folder: {error.strerror}.") from error
    try:
        yield partial(_put_file, folder, root)
    finally:
        os.close(root)


def _put_object(store: Store, name: str, data: bytes) -> Result:
    try:
        store.create(name, data)
    except Conflict:
        found = store.stat(name)
        same = found and found.size == len(data) and store.read(name) == data
        return "present" if same else "blocked"
    return "written"


def _put_file(folder: str, root: int, name: str, data: bytes) -> Result:
    # Each step is relative to an open folder, so a link cannot be slipped in between two steps.
    *parents, leaf = unescape_name(name).split(b"/")
    parent = os.dup(root)
    try:
        for part in parents:
            child = _enter(parent, part)
            os.close(parent)
            parent = child
        return _create(parent, leaf, data)
    except OSError as error:
        if error.errno in _BLOCKED:
            return "blocked"
        raise StorageError(f"Cannot write {folder}/{name}: {error.strerror}.") from error
    finally:
        os.close(parent)


def _enter(parent: int, name: bytes) -> int:
    with suppress(FileNotFoundError):
        return os.open(name, _FOLDER, dir_fd=parent)
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    return os.open(name, _FOLDER, dir_fd=parent)


def _create(parent: int, name: bytes, data: bytes) -> Result:
    try:
        descriptor = os.open(name, _NEW_FILE, 0o666, dir_fd=parent)
    except FileExistsError:
        return "present" if _has_content(parent, name, data) else "blocked"
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except BaseException:
        os.unlink(name, dir_fd=parent)
        raise
    return "written"


def _has_content(parent: int, name: bytes, data: bytes) -> bool:
    found = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if not stat.S_ISREG(found.st_mode) or found.st_size != len(data):
        return False
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent), "rb") as file:
        return file.read() == data
