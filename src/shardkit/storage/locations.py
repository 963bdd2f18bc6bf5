"""Paths and gs:// URLs as users give them, and the store behind each."""

from __future__ import annotations

import os
import re

from shardkit.errors import UsageError
from shardkit.storage.local import LocalStore
from shardkit.storage.store import Access, Store

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]*://|gs:/")


def is_remote(location: str) -> bool:
    return location.startswith("gs://")


def canonical(location: str | os.PathLike[str]) -> str:
    """Return an absolute path, or a gs:// URL, without a closing slash."""
    text = os.fspath(location)
    if not text:
        raise UsageError("A path is empty. Give a folder or gs://bucket/prefix.")
    if is_remote(text) and text[5:6] not in ("", "/"):
        return text.removesuffix("/")
    if _SCHEME.match(text):
        raise UsageError(f"{text} is neither a local path nor gs://bucket/prefix.")
    return os.path.abspath(os.path.expanduser(text))


def relative_to(location: str, root: str) -> str | None:
    """Return the name of a canonical location under `root`: "" for the root, None if outside."""
    prefix = root if root == "/" else root + "/"
    if location == root:
        return ""
    return location[len(prefix) :] if location.startswith(prefix) else None


def open_store(location: str | os.PathLike[str], access: Access) -> Store:
    """Return the store rooted at this folder or prefix. Nothing is read yet."""
    url = canonical(location)
    return _gcs_store(url, access) if is_remote(url) else LocalStore(url)


def open_file(location: str | os.PathLike[str], access: Access) -> tuple[Store, str]:
    """Return the store of a file's folder, and the file's name in it."""
    url = canonical(location)
    if is_remote(url) and url.count("/") == 2:
        return open_store(url, access), ""
    folder, _, name = url.rpartition("/")
    return open_store(folder or "/", access), name


def _gcs_store(url: str, access: Access) -> Store:
    from shardkit.storage.gcs.store import GcsStore

    return GcsStore(url, access)
