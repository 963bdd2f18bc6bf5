"""List files that together have too many rows for one task, read a file at a time.

A plain inventory report is a listing, so it is read exactly as a large folder is. In any other list
each file is understood by itself, and the pack is refused unless all are understood alike. Its rows
may name images anywhere, so each is looked up by name, where a shorter list has its folders listed.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardkit.errors import UsageError
from shardkit.sources import base, columns
from shardkit.sources.base import Inventory, PieceReader, Source
from shardkit.sources.containers.names import inside_archive
from shardkit.sources.folder_layout import OUTSIDE_ROOT, Answers, inventory_of
from shardkit.sources.folder_pieces import FolderReader, outline_of
from shardkit.sources.lists.sheet import Lacking
from shardkit.sources.lists.source import ListSource
from shardkit.storage import Stat, listing, open_file, open_store, unescape_name
from shardkit.storage.threads import map_ahead

_THREADS = 32
_WARNINGS = 10


def divided_if_long(lists: Source) -> Source:
    """Estimate the rows from the first file's, and from the bytes of all."""
    if not isinstance(lists, ListSource) or len(lists.files) == 1:
        return lists
    if inside_archive(lists.root, access := lists.options.access):
        return lists

    def stat(location: str) -> Stat:
        store, name = open_file(location, access)
        return store.stat(name) or Stat(0, 0)

    stats = list(map_ahead(stat, lists.files, threads=_THREADS))
    first = stats[lists.files.index(lists.first_file)].size
    rows = first and lists.first_rows * sum(stat.size for stat in stats) // first
    if lists.is_plain_report and rows > base.PART_IMAGES:
        return _LongReport(lists, stats, rows)
    return _LongList(lists, stats, rows) if rows > base.MAX_IMAGES else lists


class _Long(ListSource):
    large = True

    def __init__(self, lists: ListSource, stats: Sequence[Stat], rows: int) -> None:
        vars(self).update(vars(lists))
        self._estimate = rows
        self._stamp = xxhash.xxh3_128_hexdigest(repr(list(map(tuple, stats))).encode())

    def signature(self) -> str:
        """Past a point, reading every file only to hash it would take longer than the plan."""
        return self._stamp if self._estimate > base.MAX_IMAGES else super().signature()

    def parts(self, count: int) -> list[Any]:
        """Return runs of files, each about a quarter of a part."""
        step = max(1, len(self.files) * base.PART_IMAGES // (4 * self._estimate))
        positions = range(len(self.files))
        return [positions[start : start + step] for start in positions[::step]]

    def list_part(self, part: Any) -> pa.Table:
        return pa.concat_tables(self.scan(part))

    def scan(self, part: Any) -> Iterator[pa.Table]:
        """Only name the files, since reading them takes the dataset's meta columns."""
        yield pa.table({"file": list(part)})


class _LongReport(_Long):
    def scan(self, part: Any) -> Iterator[pa.Table]:
        for position in part:
            found, outside = self.report_listing(position)
            others = [pa.repeat(value, outside) for value in ("other", 0, 0, OUTSIDE_ROOT)]
            yield from (found, pa.table(others, schema=listing.SCHEMA))

    def outline(self, listing: pa.Table) -> pa.Table:
        return outline_of(listing, self.options, "")

    def reader(self, outline: pa.Table, known_meta: Mapping[str, str]) -> PieceReader:
        answers: Answers = {}
        found = inventory_of(outline, self.options, "", answers)
        return FolderReader(self.options, "", answers, replace(found, table=None))


class _LongList(_Long):
    def outline(self, listing: pa.Table) -> pa.Table:
        return listing[:0]

    def reader(self, outline: pa.Table, known_meta: Mapping[str, str]) -> PieceReader:
        """The first file settles the types of its meta columns for all."""
        first = _ListReader(self, known_meta).read(self.files.index(self.first_file))
        return _ListReader(self, {**(first.meta if first else {}), **known_meta})


@dataclass
class _OfFile(Inventory):
    file: str = ""
    reading: dict[str, str] = field(default_factory=dict)  # see `_reading`
    lacking: Lacking = field(default_factory=dict)


@dataclass(frozen=True)
class _ListReader:
    lists: ListSource
    meta: Mapping[str, str]

    def inventories(self, listing: pa.Table) -> Iterator[Inventory]:
        return filter(None, map(self.read, listing["file"].to_pylist()))

    def read(self, position: int) -> Inventory | None:
        name, lacking = self.lists.files[position], Lacking()
        look_up = partial(self._look_up, name)
        if not (found := self.lists.file_inventory(position, self.meta, look_up, lacking)):
            return None
        reading = _reading(found, multi_label=bool(self.lists.options.multi_label))
        return _OfFile(**vars(found), file=name, reading=reading, lacking=lacking)

    def _look_up(self, file: str, names: Any) -> pa.Table:
        store, tables = open_store(self.lists.root, self.lists.options.access), []
        for batch in columns.slices(pc.unique(names)):
            paths = [os.fsdecode(unescape_name(name)) for name in batch.to_pylist()]
            each = partial(map_ahead, threads=_THREADS) if store.remote else map
            stats = list(each(store.stat, paths))
            found = [stat for stat in stats if stat]
            there = batch.filter([stat is not None for stat in stats])
            arrays = [there, [s.size for s in found], [s.version for s in found]]
            tables.append(pa.table([*arrays, [None] * len(found)], schema=listing.SCHEMA))
        if not any(map(len, tables)):
            raise UsageError(
                f"None of the files that {file} names is under {self.lists.root}; the first is "
                f"{names[0].as_py()!r}. Lists of more than {base.MAX_IMAGES:,} rows must give "
                "exact paths, with their extensions. Check those, and --image-root."
            )
        return pa.concat_tables(tables)

    def joined(self, inventories: Sequence[Inventory]) -> Inventory:
        files = sorted(cast(Sequence[_OfFile], inventories), key=lambda one: one.file)
        agreed: dict[str, tuple[str, str]] = {}
        for one in files:
            for what, value in one.reading.items():
                first, file = agreed.setdefault(what, (value, one.file))
                if value != first:
                    raise UsageError(
                        f"Lists of more than {base.MAX_IMAGES:,} rows are read a file at a time, "
                        f"and these differ in the {what}: {first} in {file}, and {value} in "
                        f"{one.file}. Make them alike, or pack them apart with --append."
                    )
        said = {warning for one in files for warning in one.warnings}
        for what, (problem, fatal) in files[0].lacking.items():
            if all(what in one.lacking for one in files):
                if fatal:
                    raise UsageError(problem)
                said.add(problem)
        warnings = sorted(said)
        if (more := len(warnings) - _WARNINGS) > 0:
            warnings[_WARNINGS:] = [f"The lists gave {more:,} more warnings."]
        return Inventory(
            None,
            dict(sum((Counter(one.ignored) for one in inventories), Counter[str]())),
            dict(sorted(pair for one in inventories for pair in one.meta.items())),
            next((one.classes for one in inventories if one.classes), None),
            warnings,
            roles={role: origin for one in files for role, origin in one.roles.items()},
        )


def _reading(one: Inventory, *, multi_label: bool) -> dict[str, str]:
    """Return what must be the same in all files that have it. A test set may lack labels."""
    roles = {role: one.roles.get(role, "none") for role in ("path", "split", "group")}
    if "label" in one.roles:
        roles |= {"label": one.roles["label"], "classes": str(one.classes)}
    if multi_label:  # a blank means none of the classes only in a split that has labels
        roles |= {f"labels of {split}": said for split, said in _labels_by_split(one.table)}
    return roles | {f"type of the column {name!r}": kind for name, kind in one.meta.items()}


def _labels_by_split(rows: pa.Table) -> Iterator[tuple[str, str]]:
    given = rows["labels"] if "labels" in rows.column_names else pa.nulls(len(rows))
    labelled = columns.flags(given.is_valid())
    split = rows["split"] if "split" in rows.column_names else pa.repeat("the images", len(rows))
    numbers, names = columns.codes(split)
    with_labels = set(np.unique(numbers[labelled]).tolist())
    for number, name in enumerate(names):
        yield name, "some" if number in with_labels else "none"
