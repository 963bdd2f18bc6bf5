"""Step 3 for paths: from what a row says to a name under the image root, and to its file.

Only the folders that rows name are listed, so that sizes cost no request for each image. A row
finds its file by name, or by an id without the extension. With --loose-paths it also finds it in
another letter case, with other leading zeros, and with folders added or dropped at the front.
"""

from __future__ import annotations

import math
import os
import posixpath
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import NotFound, ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources import extensions
from shardkit.sources.columns import flags, slices, tally
from shardkit.sources.containers.names import inside_archive
from shardkit.sources.lists.cells import NO_TEXT, TEXT, Mask, Numbers, distinct, joined, positions
from shardkit.sources.lists.roles import EXTENSION, holds_paths, looks_like_path, role_of
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import Store, escape_name, is_remote, listing, open_store
from shardkit.storage.threads import map_ahead
from shardkit.text import counted, some

_ELSEWHERE = r"^(?:[A-Za-z][A-Za-z0-9+]*://|[A-Za-z]:/)"  # a URL, or a drive on Windows
_MAX_FOLDERS = 4096  # past this, their parents cost fewer requests
_MAX_SEARCHED = 1_000_000  # files, to explain rows that find none
_THREADS = 16

Near = list[tuple[str, list[str]]]  # paths without a file, and the files that loosely match them


class Paths(NamedTuple):
    sheet: Sheet
    column: str
    root: str
    options: PackOptions
    names: pa.ChunkedArray  # relative to the root, with `/`
    literal: pa.ChunkedArray  # where a path has a backslash: the name if it is no separator
    slashed: Mask  # a leading slash was taken to mean the root


def resolve(
    sheet: Sheet, column: str, root: str, options: PackOptions, folders: Sequence[str] = ()
) -> Paths:
    """`folders` has, for each list, the folder under the root where its relative paths start."""
    sheet, written = replace(sheet, warnings=[]), sheet.text(column)
    if (blank := flags(written.is_null())).all():
        raise ShardkitError(
            f"Column {column!r} of {sheet.title} is empty. Name the column of image paths "
            "with --path-column."
        )
    sheet.warn_of(blank, "Left out {rows} without a path")
    sheet, written = sheet.keep(~blank), written.drop_null()
    nested = next((name for name in sheet.fields if holds_paths(sheet, name)), None)
    if nested and not options.path_column and not holds_paths(sheet, column):
        sheet.warn(
            f"The images were found by column {column!r}, though {nested!r} has file names. "
            f"If those are the images, give --path-column {shlex.quote(nested)}."
        )
    # A URL names its object exactly: `//`, `..` and backslashes are all legal in one.
    backslashed = flags(pc.match_substring(written, "\\")) & ~_starts(written, "gs://")
    literal = pc.if_else(backslashed, written, NO_TEXT)
    if backslashed.any():
        written = pc.if_else(backslashed, pc.replace_substring(written, "\\", "/"), written)
        literal = _relative(sheet, literal, root, folders)[0]
    names, slashed, outside = _relative(sheet, written, root, folders)
    paths = Paths(sheet, column, root, options, names, literal, slashed & (not options.loose_paths))
    outside |= slashed & (not options.image_root)
    if outside.any() and not options.loose_paths:
        raise _outside(paths, int(outside.argmax()))
    return paths


def _relative(sheet: Sheet, paths: Any, root: str, folders: Sequence[str]) -> tuple[Any, ...]:
    """Return the names, which of them lost a leading slash, and which are outside the root."""
    exact, paths = _starts(paths, "gs://"), _without(paths, "file://")[0]
    foreign = flags(pc.match_substring_regex(paths, _ELSEWHERE))
    if any(folders):
        below = joined(sheet.by_file([folder and f"{folder}/" for folder in folders]), paths)
        paths = pc.if_else(_starts(paths, "/") | foreign, paths, below)
    if is_remote(root):
        paths = _without(paths, "./")[0]
    elif (untidy := flags(pc.match_substring_regex(paths, r"//|(^|/)\.\.?(/|$)")) & ~foreign).any():
        parts = (part.to_pylist() for part in slices(pc.if_else(untidy, paths, NO_TEXT)))
        tidy = ([p and posixpath.normpath(p.replace("//", "/")) for p in part] for part in parts)
        paths = pc.coalesce(pa.chunked_array((pa.array(part, TEXT) for part in tidy), TEXT), paths)
    inside = np.zeros(len(paths), bool)
    for spelling in dict.fromkeys([root, root if is_remote(root) else os.path.realpath(root)]):
        prefix = escape_name(os.fsencode(spelling.removesuffix("/") + "/"))
        paths, found = _without(paths, prefix, among=~inside)
        inside |= found
    paths, slashed = _without(paths, "/", among=~inside)
    climbs = flags(pc.match_substring_regex(paths, r"^\.\.(/|$)")) & ~exact
    return paths, slashed, climbs | (foreign & ~inside)


def _starts(paths: Any, prefix: str) -> Mask:
    return flags(pc.starts_with(paths, prefix))


def _without(paths: Any, prefix: str, among: Any = True) -> tuple[Any, Mask]:
    if (found := _starts(paths, prefix) & among).any():
        paths = pc.if_else(found, pc.utf8_slice_codeunits(paths, len(prefix)), paths)
    return paths, found


def _outside(paths: Paths, row: int) -> UsageError:
    path = paths.sheet.text(paths.column)[row].as_py()
    web = "Web addresses are not fetched. " * path.lower().startswith(("http://", "https://"))
    return UsageError(
        f"{path!r}, in {paths.sheet.place(row)}, is outside the image root {paths.root}. {web}"
        "Give --image-root the folder or gs:// prefix that holds all the images. If they have been "
        "copied from where the list says, add --loose-paths or make the paths relative."
    )


def listing_parts(paths: Paths, count: int) -> list[list[Any]]:
    """Divide the listing of the folders that hold these paths for about `count` workers."""
    store = open_store(paths.root, paths.options.access)
    folders = [""] if paths.options.loose_paths else _folders_of(paths.names)

    def parts_of(folder: str) -> list[Any]:
        try:
            return store.scan_parts(folder, min(count, math.ceil(4 * count / len(folders))))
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


def parents(names: Any) -> Any:
    halves = pc.split_pattern(names, "/", max_splits=1, reverse=True)
    return pc.if_else(pc.match_substring(names, "/"), pc.list_element(halves, 0), "")


def _folders_of(names: Any) -> list[str]:
    """Return a few folders, none inside another, that hold all of these names."""
    folders = pc.unique(parents(names))
    while len(folders) > _MAX_FOLDERS:
        depth = pc.count_substring(folders, "/")
        folders = pc.unique(pc.if_else(pc.equal(depth, pc.max(depth)), parents(folders), folders))
    kept: list[list[str]] = []
    for steps in sorted(list(takewhile(_is_plain, f.split("/"))) for f in folders.to_pylist()):
        if not kept or steps[: len(kept[-1])] != kept[-1]:
            kept.append(steps)
    return ["/".join(steps) for steps in kept]


def _is_plain(step: str) -> bool:
    """Tell whether a folder can be asked for by this name. If not, its parent is listed."""
    one_spelling = unicodedata.normalize("NFC", step) == unicodedata.normalize("NFD", step)
    legal = step not in ("", ".", "..") and "\\" not in step and len(step.encode()) <= 255
    return one_spelling and legal and step.isprintable()


def match(paths: Paths, files: pa.Table) -> tuple[pa.Table, int]:
    """Return each row's file, or nulls, and the number of images beside them that no row names."""
    closed = files["name"].filter(pc.equal(files["problem"], listing.UNREADABLE_FOLDER))
    if files["problem"].null_count < len(files):
        folder_problems = pa.array([listing.UNREADABLE_FOLDER, listing.LINK_LOOP])
        files = files.filter(pc.invert(pc.is_in(files["problem"], folder_problems)))
    names, options = files["name"], paths.options
    found = positions(paths.names, names)  # for each row, its file or -1
    if paths.literal.null_count < len(found):
        found = np.where((literal := positions(paths.literal, names)) >= 0, literal, found)
    usual, rare = _ends_in(names, *extensions.USUAL), _ends_in(names, *extensions.RARE)
    if (found < 0).any():
        # macOS stores an accent apart from its letter, and lists seldom do.
        asked, spelled = _decomposed(paths.names), _decomposed(names)
        ids = pc.list_element(pc.split_pattern(spelled, ".", max_splits=1, reverse=True), 0)
        _fill(paths, found, names, asked, pc.if_else(usual | rare, spelled, NO_TEXT))
        _fill(paths, found, names, asked, pc.if_else(usual, ids, NO_TEXT))
        more = _ends_in(names, *options.extensions) if options.extensions else rare & all(found < 0)
        _fill(paths, found, names, asked, pc.if_else(more, ids, NO_TEXT))
        if (left := rare & flags(pc.is_in(ids, asked.filter(found < 0)))).any():
            endings = pc.replace_substring_regex(names.filter(left), r"(?s).*\.", ".")
            paths.sheet.warn(extensions.left_out(tally(pc.utf8_lower(endings)), options))
    if (found < 0).any() and options.loose_paths:
        _fill_loosely(paths, found, names)
    if (found < 0).any():
        _explain(paths, found, names, closed)
    usual[found[found >= 0]] = False
    _refuse_image_in_header(paths, names.filter(usual))
    return files.take(pa.array(found, mask=found < 0)), int(usual.sum())


def _ends_in(names: Any, *endings: str) -> Mask:
    return flags(pc.match_substring_regex(names, extensions.ending_in(*endings) + "$"))


def _decomposed(names: Any) -> Any:
    is_ascii = pc.all(pc.string_is_ascii(names), min_count=0).as_py()
    return names if is_ascii else pc.utf8_normalize(names, "NFD")


def _fill(paths: Paths, found: Numbers, names: Any, asked: Any, offered: Any) -> None:
    """Give each row that has no file yet the one that is `offered` as the row has `asked`."""
    rows = np.flatnonzero(found < 0)
    asked = asked.take(rows)
    # Hashes the rows and not the files, since usually only a few rows are left.
    row_of = positions(offered, asked)
    hits, file_of = np.flatnonzero(row_of >= 0), np.full(len(rows), -1, np.int64)
    if (counts := np.bincount(row_of[hits], minlength=1)).max() > 1:
        rivals = names.filter(row_of == counts.argmax()).to_pylist()
        raise _ambiguous(paths, rows[counts.argmax()], rivals)
    file_of[row_of[hits]] = hits
    found[rows] = file_of[positions(asked, asked)]


def _fill_loosely(paths: Paths, found: Numbers, names: Any) -> None:
    rows = np.flatnonzero(found < 0)
    wanted, owners = paths.names.take(rows), dict[str, str]()
    nearest = _nearest(wanted, _spare(names, names.take(found[found >= 0])))
    for row, path, files in zip(rows, _loose(wanted), nearest, strict=True):
        if len(files) > 1:
            raise _ambiguous(paths, row, files)
        # `cat/1.jpg` and `dog/1.jpg` are two images, though both end in the file `1.jpg`.
        if files and owners.setdefault(files[0], path) != path:
            raise UsageError(
                f"With --loose-paths, {paths.sheet.place(row)} would get {files[0]}, as another "
                "path does. Give an --image-root further up, or correct the paths."
            )
    found[rows] = positions(pa.array([f[0] if f else None for f in nearest], TEXT), names)


def _ambiguous(paths: Paths, row: Any, files: list[str]) -> ShardkitError:
    return ShardkitError(
        f"{paths.names[row].as_py()!r}, in {paths.sheet.place(row)}, could be any of "
        f"{some(sorted(files))}. Write the whole path in the list, or give an --image-root that "
        "holds only one of them."
    )


def _spare(names: Any, taken: Any) -> Any:
    """Return the images among these names that no row has."""
    images = pc.match_substring_regex(names, EXTENSION + "$")
    return names.filter(pc.and_not(images, pc.is_in(names, taken)))


def _loose(names: Any) -> list[str]:
    """Return `/cat/7` for `Cat/007.JPG`: no letter case, extension or leading zeros."""
    bare = pc.replace_substring_regex(pc.utf8_lower(_decomposed(names)), rf"({EXTENSION}|\.0)$", "")
    return list(pc.replace_substring_regex(joined("/", bare), "/0+([0-9])", r"/\1").to_pylist())


def _nearest(wanted: Any, files: Any) -> list[list[str]]:
    """Return for each path the files that loosely end in it, or else that it loosely ends in."""

    def ends(path: str) -> list[str]:  # /a/b/c, /b/c, /c
        return [path[slash.start() :] for slash in re.finditer("/", path)]

    ending_in: dict[str, list[str]] = {path: [] for path in _loose(wanted)}
    named: dict[str, list[str]] = {}
    for name, file in zip(_loose(files), files.to_pylist(), strict=True):
        named.setdefault(name, []).append(file)
        for end in filter(ending_in.__contains__, ends(name)):
            ending_in[end].append(file)
    return [ending_in[p] or next(filter(None, map(named.get, ends(p))), []) for p in _loose(wanted)]


def _refuse_image_in_header(paths: Paths, unlisted: Any) -> None:
    """A first row such as `7,owl` looks like a header, until the image 7.jpg turns up."""
    sheet, title = paths.sheet, paths.sheet.header.get(paths.column)
    if not (title and sheet.separator) or role_of(title) == "path":
        return
    for image in unlisted.filter(pc.starts_with(unlisted, title + "."))[:1].to_pylist():
        other = "label" if len(sheet.columns) == 2 else "NAME"
        names = ",".join("path" if name == paths.column else other for name in sheet.columns)
        raise UsageError(
            f"The first row of {sheet.title} looks like a header, but also names {image}. "
            f"If there is no header, give --columns {names}. If it is one, call that column path."
        )


def _explain(paths: Paths, found: Numbers, names: Any, closed: Any) -> None:
    """Look for the cause of rows without a file. Raise it if the pack cannot go on, else warn."""
    sheet, options, lost = paths.sheet, paths.options, found < 0
    wanted, taken = paths.names.filter(lost), names.take(found[~lost])
    for folder in closed.to_pylist():
        if not folder or pc.any(pc.starts_with(wanted, folder + "/")).as_py():
            raise ShardkitError(
                f"Cannot read the folder {paths.root}/{folder}, which rows name: permission "
                "denied. Make it readable, or take its rows out."
            )
    # A leading slash may turn out to mean a place outside the root.
    slashed = np.flatnonzero(paths.slashed & lost)
    probed = slashed[:: len(slashed) // 1000 + 1]
    for row, path in zip(probed, sheet.text(paths.column).take(probed).to_pylist(), strict=True):
        if os.path.exists(path):
            raise _outside(paths, int(row))

    all_listed = options.loose_paths or inside_archive(paths.root, options.access)
    if not all_listed and distinct(parents(wanted)) - distinct(parents(names)):
        store = open_store(paths.root, options.access)
        batches = (batch for part in store.scan_parts("", 1) for batch in store.scan(part))
        every = chain.from_iterable(batch["name"].to_pylist() for batch in batches)
        names = pa.array(islice(every, _MAX_SEARCHED), TEXT)
    spare, step = _spare(names, taken)[:_MAX_SEARCHED], len(wanted) // 1000 + 1
    sample = wanted.take(np.arange(0, len(wanted), step))
    nearest = zip(sample.to_pylist(), _nearest(sample, spare), strict=True)
    pairs = [(path, files) for path, files in nearest if files]
    if not pairs and len(slashed) == paths.slashed.sum() > 0:
        raise _outside(paths, int(slashed[0]))
    if lost.all():
        raise UsageError(
            f"None of the files in column {paths.column!r} of {sheet.title} is under {paths.root}; "
            f"the first is {sample[0].as_py()!r}. "
            + (_other_root(paths, pairs) or _loose_advice(pairs) or _last_resort(paths, spare))
        )
    if pairs := [(path, files) for path, files in pairs if len(files) == 1]:
        problem = f"{counted(len(wanted), 'row')} found no file as written. {_loose_advice(pairs)}"
        if min(len(wanted), step * len(pairs)) > options.skips_allowed(len(sheet)):
            raise UsageError(f"{problem} To skip them instead, raise --max-skipped.")
        sheet.warn(problem)


def _other_root(paths: Paths, pairs: Near) -> str:
    """Name the image root under which the files lie as written, or each one that would do."""
    homes, exact = set(), True
    for path, file in ((path, file) for path, files in pairs for file in files):
        homes.add(home := "/".join(file.split("/")[: -path.count("/") - 1]))
        exact &= f"{home}/{path}" in (file, file.rpartition(".")[0])
    loose = " --loose-paths" * (not exact)
    roots = sorted(f"--image-root {shlex.quote(f'{paths.root}/{home}')}{loose}" for home in homes)
    if len(roots) > 1 and any(len(files) > 1 for _, files in pairs):
        # train/ and test/ often share ids, and the wrong one would mislabel every image.
        return f"Several folders have it. Choose the list's own: {some(roots, 10)}"
    return f"Try {roots[0]}" if exact and len(roots) == 1 else ""


def _loose_advice(pairs: Near) -> str:
    ends = {path: files[0] for path, files in pairs[:1] + pairs[-1:]}
    shown = ", and ".join(f"{path!r} for the file {file!r}" for path, file in ends.items())
    return shown and (
        f"The list has {shown}. Make the paths exact and relative to the image root, or give "
        "--loose-paths, which overlooks letter case, leading zeros, the extension and folders at "
        "the front."
    )


def _last_resort(paths: Paths, spare: Any) -> str:
    """Look for a file that one word of the first path names, or only its last step."""
    words = (first := paths.names[0].as_py()).split()
    tries = pa.array([words[-1], posixpath.basename(first), words[0]], TEXT)
    by_last_word, by_name, by_first_word = _nearest(tries, spare)
    if by_last_word and len(words) > 1 and looks_like_path(first):
        return f"If {words[-1]!r} is the file, give --path-column {len(words)}."
    if by_name:
        return (
            f"A file of that name is {by_name[0]!r}. Give --loose-paths, and as --image-root the "
            "folder below which the paths in the list and on disk agree."
        )
    if by_first_word:
        return (
            f"If the id is {words[0]!r}, save the list as a CSV with the header id,label. Or give "
            "--columns id,label, with one more name for each further column."
        )
    return "Give their folder as --image-root, or the column of paths as --path-column."
