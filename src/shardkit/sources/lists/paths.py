"""Turning paths, as rows spell them, into names under the image root."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.sources.columns import flags, slices
from shardkit.sources.lists.cells import NO_TEXT, TEXT, joined
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import is_remote
from shardkit.storage.names import escape_name

_ELSEWHERE = r"^(?:[A-Za-z][A-Za-z0-9+]*://|[A-Za-z]:/)"  # a URL, or a drive on Windows
_UNTIDY = r"//|(?:^|/)\.\.?(?:/|$)"
_CLIMBS = r"^\.\.(?:/|$)"


@dataclass(frozen=True)
class Paths:
    names: pa.ChunkedArray  # relative to the root, with `/`
    literal: pa.ChunkedArray  # where a path has a backslash: the name if it is no separator
    slashed: NDArray[np.bool_]  # a leading slash was taken to mean the root


def resolve(
    sheet: Sheet, column: str, root: str, *, root_given: bool, folders: Sequence[str] = ()
) -> Paths:
    """Return each row's name under `root`. Raises UsageError for a path outside it.

    `folders` has, for each list file, the folder under the root where its relative paths start.
    """
    written = sheet.text(column)
    names, slashed, outside = _relative(sheet, written, root, folders, backslashes=True)
    if not root_given:
        outside |= slashed
    if outside.any():
        raise outside_error(sheet, column, int(outside.argmax()), root)
    literal = pc.if_else(pc.match_substring(written, "\\"), written, NO_TEXT)
    if literal.null_count < len(literal):
        literal = _relative(sheet, literal, root, folders, backslashes=False)[0]
    return Paths(names, literal, slashed)


def outside_error(sheet: Sheet, column: str, row: int, root: str) -> UsageError:
    path = sheet.text(column)[row].as_py()
    step = "Give --image-root a folder or gs:// prefix that holds all the images."
    if path.lower().startswith(("http://", "https://")):
        step = "Web addresses are not fetched: download the images, and give --image-root."
    elif path[1:3] in (":/", ":\\"):
        step = "Make the paths relative, and give their folder as --image-root."
    return UsageError(f"{path!r}, in {sheet.place(row)}, is outside the image root {root}. {step}")


def _relative(
    sheet: Sheet, paths: Any, root: str, folders: Sequence[str], *, backslashes: bool
) -> tuple[Any, NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the names, which of them lost a leading slash, and which are outside the root."""
    # A URL names its object exactly: `//`, `..` and backslashes are all legal in one.
    exact = flags(pc.starts_with(paths, "gs://"))
    if backslashes and _any(pc.match_substring(paths, "\\")):
        paths = pc.if_else(exact, paths, pc.replace_substring(paths, "\\", "/"))
    paths = _without(paths, "file://")[0]
    absolute = flags(pc.starts_with(paths, "/"))
    foreign = flags(pc.match_substring_regex(paths, _ELSEWHERE))
    if any(folders):
        starts = pa.array([f"{folder}/" if folder else "" for folder in folders], TEXT)
        paths = pc.if_else(absolute | foreign, paths, joined(starts.take(sheet.origins), paths))
    if is_remote(root):
        paths = _without(paths, "./")[0]
    else:
        paths = _tidy(paths, flags(pc.match_substring_regex(paths, _UNTIDY)) & ~foreign)
    inside = np.zeros(len(paths), bool)
    for spelling in dict.fromkeys([root, root if is_remote(root) else os.path.realpath(root)]):
        prefix = escape_name(os.fsencode(spelling.removesuffix("/") + "/"))
        paths, found = _without(paths, prefix, among=~inside)
        inside |= found
    paths, slashed = _without(paths, "/", among=~inside)
    climbs = flags(pc.match_substring_regex(paths, _CLIMBS)) & ~exact
    return paths, slashed, climbs | (foreign & ~inside)


def _any(mask: Any) -> bool:
    return bool(pc.any(mask).as_py())


def _without(paths: Any, prefix: str, among: Any = True) -> tuple[Any, NDArray[np.bool_]]:
    found = flags(pc.starts_with(paths, prefix)) & among
    if found.any():
        paths = pc.if_else(found, pc.utf8_slice_codeunits(paths, len(prefix)), paths)
    return paths, found


def _tidy(paths: Any, untidy: NDArray[np.bool_]) -> Any:
    if not untidy.any():
        return paths
    chunks = [
        pa.array([p and posixpath.normpath(p.replace("//", "/")) for p in part.to_pylist()], TEXT)
        for part in slices(pc.if_else(untidy, paths, NO_TEXT))
    ]
    return pc.coalesce(pa.chunked_array(chunks, TEXT), paths)
