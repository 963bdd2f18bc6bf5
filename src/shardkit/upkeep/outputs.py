"""Files that commands write for the user, such as a report: whole, and never over the dataset."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shardkit.commit.work_files import unique
from shardkit.errors import StorageError, UsageError
from shardkit.format import layout, tfds
from shardkit.format.manifest import Manifest
from shardkit.stages.job import Location
from shardkit.storage import WORK, Access, Store, canonical, is_remote, open_file, relative_to

_OWN = (
    layout.MANIFEST,
    layout.SKIPPED,
    tfds.INFO,
    tfds.FEATURES,
    tfds.LABELS,
    "index",
    "keys",
    WORK,
)


def checked_output(location: Location, store: Store, manifest: Manifest) -> str:
    """Return the full path or URL, unless writing there would harm the dataset."""
    path = canonical(location)
    exists = path.count("/") == 2 if is_remote(path) else os.path.isdir(path)
    if exists or os.fspath(location).endswith("/"):
        raise UsageError(f"{path} is a folder. Give the name of the file to write.")
    check_apart(path, store, manifest)
    return path


def check_apart(path: str, store: Store, manifest: Manifest) -> None:
    """Refuse the dataset's own folder, and the names in it that the dataset uses."""
    name = relative_to(_resolved(path), _resolved(store.url))
    if name == "":
        raise UsageError(f"{path} is the folder of the dataset itself. Write to another.")
    prefixes = tuple(f"{split}-" for split in manifest.splits)
    if name and (name.partition("/")[0] in _OWN or name.startswith(prefixes)):
        raise UsageError(f"{path} is a name that the dataset uses. Write to another.")


def write_output(path: str, pieces: Iterable[bytes], access: Access) -> None:
    """Write the whole file. If that fails, an earlier file of this name stays as it was."""
    if is_remote(path):
        store, name = open_file(path, access)
        if found := store.stat(name):
            store.replace(name, b"".join(pieces), found.version)
        else:
            store.create(name, b"".join(pieces))
        return
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if _is_replaceable(path):
            _replace(os.path.realpath(path), pieces)
        else:
            with open(path, "wb") as file:
                file.writelines(pieces)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error


def _is_replaceable(path: str) -> bool:
    """A pipe or a device is not. Nor is a file whose permissions, or whose folder's, forbid it."""
    if not os.path.exists(path):
        return True
    folder = os.path.dirname(os.path.realpath(path))
    return os.path.isfile(path) and os.access(path, os.W_OK) and os.access(folder, os.W_OK)


def _replace(path: str, pieces: Iterable[bytes]) -> None:
    temporary = os.path.join(os.path.dirname(path), f".shardkit-{unique()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # there is no earlier file, or no modes on this file system
                shutil.copymode(path, temporary)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
        try:
            os.replace(temporary, path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(temporary, path)  # a single file, mounted into a container
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def _resolved(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)
