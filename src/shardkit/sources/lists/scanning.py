"""Listing only the folders that rows name, to learn sizes without a request for each image."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import NotFound
from shardkit.storage import Store, listing
from shardkit.storage.threads import map_ahead

_MAX_FOLDERS = 4096  # past this, their parents cost fewer requests
_MAX_NAME_BYTES = 255
_THREADS = 16


def folders_of(names: Any) -> list[str]:
    """Return a few folders, none inside another, that hold all of these names."""
    folders = pc.unique(_parents(names)).drop_null()
    while len(folders) > _MAX_FOLDERS:
        depth = pc.count_substring(folders, "/")
        folders = pc.unique(pc.if_else(pc.equal(depth, pc.max(depth)), _parents(folders), folders))
    kept: list[list[str]] = []
    for steps in sorted(list(takewhile(_is_plain, f.split("/"))) for f in folders.to_pylist()):
        if not kept or steps[: len(kept[-1])] != kept[-1]:
            kept.append(steps)
    return ["/".join(steps) for steps in kept]


def _parents(names: Any) -> Any:
    halves = pc.split_pattern(names, "/", max_splits=1, reverse=True)
    return pc.if_else(pc.match_substring(names, "/"), pc.list_element(halves, 0), "")


def _is_plain(step: str) -> bool:
    """Tell whether a folder can be asked for by this name. If not, its parent is listed."""
    one_spelling = unicodedata.normalize("NFC", step) == unicodedata.normalize("NFD", step)
    return (
        one_spelling
        and step not in ("", ".", "..")
        and step.isprintable()
        and "\\" not in step
        and len(step.encode()) <= _MAX_NAME_BYTES
    )


def divide(store: Store, folders: Sequence[str], count: int) -> list[list[Any]]:
    """Return groups of the store's parts, for about `count` workers."""
    each = min(count, math.ceil(4 * count / max(len(folders), 1)))

    def parts_of(folder: str) -> list[Any]:
        try:
            return store.scan_parts(folder, each)
        except NotFound:
            if not folder:
                raise
            return []  # its rows are reported as missing

    parts = [part for found in map_ahead(parts_of, folders, threads=_THREADS) for part in found]
    groups = min(len(parts), 4 * count)
    return [parts[start::groups] for start in range(groups)]


def scan(store: Store, parts: Iterable[Any]) -> pa.Table:
    found = map_ahead(lambda p: list(store.scan(p)), parts, threads=_THREADS if store.remote else 1)
    return pa.Table.from_batches([batch for part in found for batch in part], listing.SCHEMA)
