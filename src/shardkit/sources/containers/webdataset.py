"""Tars of webdataset and img2dataset, in which the files that share a stem are one record.

Beside `0042.jpg`, the file `0042.cls` is the label, and `0042.txt` and `0042.json` are the meta
columns `txt` and `json`. As in webdataset, a stem ends at the first dot, so `0042.en.txt` gives the
column `en.txt`. It ends at the last dot if that finds as many side files, or if the first would
join images such as `a.1.jpg` and `a.2.jpg`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.options import PackOptions
from shardkit.sources import columns
from shardkit.sources.base import Inventory
from shardkit.sources.containers import names
from shardkit.sources.containers.members import replaced
from shardkit.sources.containers.tars import MAX_TEXT_BYTES, SIDE_FILES
from shardkit.text import format_size, some

OPTIONS = (
    "image_column", "label_column", "split_column", "group_column", "meta_columns", "list_columns",
)  # fmt: skip

_TEXT = pa.large_string()
_FIRST_DOT = r"(?s)^(?P<stem>(?:.*/)?[^./]+)\.(?P<ending>[^/]*)$"
_LAST_DOT = r"(?s)^(?P<stem>.*)\.(?P<ending>[^./]*)$"
_MAX_COLUMNS = 32


@dataclass(frozen=True)
class Samples:
    members: pa.Table  # without the side files, which are in `values`
    values: dict[str, pa.ChunkedArray]  # as text, by the ending of the side file; a row a member
    passed_over: dict[str, int]  # images that --image-column did not choose
    options: PackOptions

    @classmethod
    def among(
        cls, members: pa.Table, options: PackOptions, known_meta: Mapping[str, str]
    ) -> Samples | None:
        """Return None for a plain archive, in which few images have a note beside them."""
        if members["text"].null_count == len(members) and not options.image_column:
            return None
        images, passed_over = names.is_image(members["name"], options), {}
        if ending := options.image_column:
            chosen = pc.ends_with(members["name"], "." + ending.lstrip("."), ignore_case=True)
            if (others := images & ~columns.flags(chosen)).any():
                passed_over = {f"not .{ending.lstrip('.')}": int(others.sum())}
                members, images = members.filter(~others), images[~others]
        sides, clash = _side_files(members["name"], images, _FIRST_DOT)
        if clash or any("." in name for name in sides):
            by_last_dot = _side_files(members["name"], images, _LAST_DOT)
            count = _covered if clash else _paired
            if not by_last_dot[1] and count(by_last_dot[0]) >= count(sides):
                sides, clash = by_last_dot
        is_known = any(name in known_meta or name.endswith("cls") for name in sides)
        if not (is_known or ending or 2 * _covered(sides) > images.sum()):
            return None
        if clash:
            raise UsageError(
                f"{some(clash)} share a stem, and a record holds one image. Choose it by its "
                f"ending, as in --image-column {clash[0].rpartition('/')[2].partition('.')[2]}."
            )
        if len(sides) > _MAX_COLUMNS:
            raise UsageError(
                f"The side files have {len(sides):,} endings, such as {some(sides)}, and the limit "
                f"is {_MAX_COLUMNS}. Give the archive as --image-root of a list of its images."
            )
        keep, values, problem = np.ones(len(members), bool), {}, members["problem"]
        for name, rows in sides.items():
            keep[rows[rows >= 0]] = False
            texts = members["text"].take(pa.array(rows, mask=rows < 0))
            values[name] = _decoded(texts, name, options.encoding)
            bad = (rows >= 0) & columns.flags(values[name].is_null())
            fault = f"its .{name} is over {format_size(MAX_TEXT_BYTES)}, or is not "
            fault += "JSON" if name.endswith("json") else "UTF-8 (see --encoding)"
            problem = pc.if_else(bad, fault, problem)
        members = replaced(members, "problem", problem).filter(keep)
        return cls(members, {n: v.filter(keep) for n, v in values.items()}, passed_over, options)

    @property
    def have_labels(self) -> bool:
        return bool(self._label_column)

    @property
    def _label_column(self) -> str | None:
        options, found = self.options, [name for name in self.values if name.endswith("cls")]
        if options.label_column or options.labels or options.label_pattern:
            return options.label_column
        if len(found) > 1:
            raise UsageError(f"The label could be {some(found)}. Choose one with --label-column.")
        return next(iter(found), None)

    def describe(
        self, found: Inventory, rows: Any, files: Sequence[str], known_meta: Mapping[str, str]
    ) -> None:
        """Add what the side files say to the images of a folder, which are these `rows`."""
        # A plain archive need not load the readers of lists.
        from shardkit.sources.containers import fields
        from shardkit.sources.lists.cells import Column

        members, options = self.members.take(rows), self.options
        if self.have_labels:
            options = replace(options, label_column=self._label_column)
        else:
            options = replace(options, labels="none", label_pattern=None, multi_label=None)
        if not options.split_column:  # then the folders or the archives' names have the last word
            options = replace(options, split=None, split_name="train", split_map=None)
        forms: dict[str, Any] = {"cls": "text", "txt": "typed", "json": "json"}
        described = {
            name: Column(values.take(rows), forms[name.rpartition(".")[2]])
            for name, values in self.values.items()
        }
        file = members["file"].to_numpy()
        numbers = np.arange(len(file)) - file.searchsorted(file) + 1
        sheet = fields.sheet_of(members, described, files, numbers)
        roles = fields.roles_in(sheet, options)
        said = fields.inventory_of(members, sheet, roles, options, known_meta)
        for name in said.table.column_names:
            if name not in ("key", "size", "version"):
                found.table = columns.with_column(found.table, name, said.table[name])
        found.meta, found.classes = said.meta, said.classes
        found.roles |= said.roles
        found.warnings += said.warnings


def are_side_files(members: pa.Table, images: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Tell the texts that may belong to an image from others, such as each tar's README.txt."""
    stems = pc.struct_field(pc.extract_regex(members["name"], _FIRST_DOT), "stem")
    return columns.flags(pc.and_(members["text"].is_valid(), pc.is_in(stems, stems.filter(images))))


def _side_files(
    files: Any, images: NDArray[np.bool_], pattern: str
) -> tuple[dict[str, NDArray[np.int64]], list[str]]:
    """Return for each ending the side file of each image or -1, and images that share one."""
    parts = pc.extract_regex(files, pattern)
    stems = pc.struct_field(parts, "stem")
    endings, spellings = columns.codes(pc.utf8_lower(pc.struct_field(parts, "ending")))
    is_side = np.array([*(f".{name}".endswith(SIDE_FILES) for name in spellings), False])[endings]
    image_rows, side_rows = np.flatnonzero(images), np.flatnonzero(is_side)
    image_stems = stems.take(image_rows)
    side_rows = side_rows[columns.flags(pc.is_in(stems.take(side_rows), image_stems))]
    sides = {}
    for number in np.unique(endings[side_rows])[: _MAX_COLUMNS + 1]:
        rows = side_rows[endings[side_rows] == number]
        at = pc.index_in(image_stems, stems.take(rows)).fill_null(-1).to_numpy()
        sides[spellings[number]] = np.full(len(files), -1)
        sides[spellings[number]][image_rows] = np.append(rows, -1)[at]
    for rows in sides.values():
        if (uses := np.bincount(rows[rows >= 0])).max() > 1:
            return sides, files.filter(rows == uses.argmax()).to_pylist()
    return sides, []


def _covered(sides: Mapping[str, NDArray[np.int64]]) -> int:
    """Count the images that have any side file."""
    return int(np.any([rows >= 0 for rows in sides.values()], axis=0).sum())


def _paired(sides: Mapping[str, NDArray[np.int64]]) -> int:
    """Count the side files that have an image."""
    return sum(int((rows >= 0).sum()) for rows in sides.values())


def _decoded(texts: Any, ending: str, encoding: str | None) -> pa.ChunkedArray:
    """Return side files as text, JSON in its compact form, and null for those that are neither."""
    from shardkit.sources.lists.cells import to_json

    def decode(data: bytes) -> str | None:
        text = names.decoded(data.removeprefix(b"\xef\xbb\xbf"), encoding)
        if text is None or not ending.endswith("json"):
            return text
        try:  # half of a surrogate pair, as in a caption that was cut, becomes a question mark
            return str(to_json(json.loads(text)).encode(errors="replace").decode())
        except (ValueError, RecursionError):
            return None

    parts = (part.to_pylist() for part in columns.slices(texts))
    arrays = [pa.array([None if d is None else decode(d) for d in part], _TEXT) for part in parts]
    return pa.chunked_array(arrays, _TEXT)
