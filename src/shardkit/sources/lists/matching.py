"""Joining rows to the files that a listing found."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources import extensions
from shardkit.sources.columns import flags, rsplit, tally
from shardkit.sources.lists.paths import Paths, outside_error
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.lists.vocabulary import EXTENSION
from shardkit.storage import listing
from shardkit.text import some

_FOLDER_PROBLEMS = (listing.UNREADABLE_FOLDER, listing.LINK_LOOP)
_PROBES = 1000


@dataclass(frozen=True)
class Matches:
    files: pa.Table  # the listing's row for each row of the sheet; nulls where there is none
    unlisted: int  # images that no row names


def match(
    sheet: Sheet,
    column: str,
    paths: Paths,
    files: pa.Table,
    root: str,
    options: PackOptions,
    warnings: list[str],
) -> Matches:
    """Find each row's file: by its name, by its name with accents spelled otherwise, or by id."""
    closed = files["name"].filter(pc.equal(files["problem"], listing.UNREADABLE_FOLDER))
    if files["problem"].null_count < len(files):
        files = files.filter(pc.invert(pc.is_in(files["problem"], pa.array(_FOLDER_PROBLEMS))))
    names = files["name"]
    is_image = _ends_in(names, *extensions.USUAL)

    found = _positions(paths.names, names)
    if paths.literal.null_count < len(sheet):
        literal = _positions(paths.literal, names)
        found = np.where(literal >= 0, literal, found)
    if (found < 0).any():
        _match_loosely(sheet, paths.names, names, is_image, found)
    if options.extensions:
        _match_loosely(sheet, paths.names, names, _ends_in(names, *options.extensions), found)
    if (found < 0).all():
        _match_loosely(sheet, paths.names, names, _ends_in(names, *extensions.RARE), found)
    elif (found < 0).any():
        rare = names.filter(_ends_in(names, *extensions.RARE)).combine_chunks()
        stems, endings = rsplit(rare, ".")
        endings = endings.filter(pc.is_in(stems, paths.names.filter(found < 0)))
        if len(endings):
            counts = {f".{name}": n for name, n in tally(pc.utf8_lower(endings)).items()}
            warnings.append(extensions.left_out(counts, options))

    lost = found < 0
    if lost.any():
        _check_readable(paths.names.filter(lost), closed, root)
        _check_slashed(sheet, column, paths.slashed, lost, root)
    if lost.all():
        raise _nothing_found(sheet, column, paths.names[0].as_py(), names, root)
    is_image[found[~lost]] = False
    return Matches(files.take(pa.array(found, mask=lost)), int(is_image.sum()))


def _ends_in(names: Any, *endings: str) -> NDArray[np.bool_]:
    return flags(pc.match_substring_regex(names, extensions.ending_in(*endings) + "$"))


def _positions(wanted: Any, names: Any) -> NDArray[np.int64]:
    found = pc.index_in(wanted, names, skip_nulls=True).fill_null(-1)
    return np.array(found.to_numpy(), np.int64)


def _decomposed(names: Any) -> Any:
    if pc.all(pc.string_is_ascii(names), min_count=0).as_py():
        return names
    return pc.utf8_normalize(names, "NFD")


def _match_loosely(
    sheet: Sheet, wanted: Any, names: Any, is_image: NDArray[np.bool_], found: NDArray[np.int64]
) -> None:
    """Fill the gaps in `found`. macOS stores an accent apart from its letter; lists seldom do."""
    images = np.flatnonzero(is_image)
    spelled = _decomposed(names.filter(is_image))
    stems = pc.list_element(pc.split_pattern(spelled, ".", max_splits=1, reverse=True), 0)
    for forms in (spelled, stems):
        rows = np.flatnonzero(found < 0)
        asked = _decomposed(wanted.take(rows))
        if not len(rows) or not len(images):
            return
        # Hashes the rows and not the files, since usually only a few rows are left.
        first_row = _positions(forms, asked)
        hits = np.flatnonzero(first_row >= 0)
        if len(hits) == 0:
            continue
        counts = np.bincount(first_row[hits], minlength=len(rows))
        if counts.max() > 1:
            row = int(counts.argmax())
            rivals = sorted(names.take(images[first_row == row]).to_pylist())
            raise ShardkitError(
                f"{asked[row].as_py()!r}, in {sheet.place(rows[row])}, could be any of "
                f"{some(rivals)}. Write the whole file name in the list, or remove the others."
            )
        file_of = np.full(len(rows), -1, np.int64)
        file_of[first_row[hits]] = images[hits]
        found[rows] = file_of[_positions(asked, asked)]


def _check_readable(lost: Any, closed: Any, root: str) -> None:
    for folder in closed.to_pylist():
        if not folder or pc.any(pc.starts_with(lost, folder + "/")).as_py():
            raise ShardkitError(
                f"Cannot read the folder {root}/{folder}, which rows name: permission denied. "
                "Make it readable, or take its rows out."
            )


def _check_slashed(
    sheet: Sheet, column: str, slashed: NDArray[np.bool_], lost: NDArray[np.bool_], root: str
) -> None:
    """Refuse a leading slash that turns out to mean a place outside the root."""
    rows = np.flatnonzero(slashed & lost)
    if len(rows) and len(rows) == slashed.sum():
        raise outside_error(sheet, column, int(rows[0]), root)
    if len(rows):
        probed = rows[:: len(rows) // _PROBES + 1]
        for row, path in zip(probed, sheet.text(column).take(probed).to_pylist(), strict=True):
            if os.path.exists(path):
                raise outside_error(sheet, column, int(row), root)


def _nothing_found(sheet: Sheet, column: str, first: str, names: Any, root: str) -> UsageError:
    step = "Give their folder as --image-root, or the column of paths as --path-column."
    bare = pc.replace_substring_regex(names, EXTENSION + "$", "")
    word = first.partition(" ")[0]
    if word != first and pc.index(bare, word).as_py() >= 0:
        step = f"If the id is {word!r}, save the list as a CSV with the header id,label."
    for forms in (names, bare):
        if below := forms.filter(pc.ends_with(forms, "/" + first)).to_pylist():
            # train/ and test/ often share ids, and the wrong one would mislabel every image.
            homes = {shlex.quote(f"{root}/{name.removesuffix('/' + first)}") for name in below}
            step = "Try" if len(homes) == 1 else "Several folders have it. Choose the list's own:"
            step += " " + some((f"--image-root {home}" for home in sorted(homes)), 10)
    return UsageError(
        f"None of the files in column {column!r} of {sheet.title} is under {root}; "
        f"the first is {first!r}. {step}"
    )
