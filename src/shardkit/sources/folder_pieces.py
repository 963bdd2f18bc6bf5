"""A listing of files that is too long for one task, read a piece at a time.

No piece can tell by itself whether `train` is a split or a class. So the layout is first read from
an outline, a few files of every sort of folder, and each piece then goes by those answers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.options import PackOptions
from shardkit.sources import columns, extensions
from shardkit.sources.base import SPLIT_FOLDERS, Inventory
from shardkit.sources.folder_layout import (
    LIST_EXTENSIONS,
    Answers,
    inventory_of,
    is_hidden,
    mapped_folder,
)

_FOLDERS_OF_A_SORT = 5_000  # at each depth. No answer changes after the first few


def outline_of(listing: pa.Table, options: PackOptions, source: str) -> pa.Table:
    """Return the first file of each sort in the first folders of each sort.

    An outline of outlines is that of the whole listing, however it was divided.
    """
    if not len(listing):
        return listing
    firsts = pa.concat_tables(_first_files(rows, options) for rows in columns.slices(listing))
    firsts = _first_files(firsts, options).sort_by("name")
    above = source.count("/") + bool(source)
    splits = SPLIT_FOLDERS.union(options.split_map or ())
    seen: dict[object, set[tuple[str, ...]]] = defaultdict(set)
    keep = np.zeros(len(firsts), bool)
    sorts = _sorts_of_files(firsts, options)[1].tolist()
    for row, name in enumerate(firsts["name"].to_pylist()):
        path = tuple(name.split("/")[:-1])
        below = path[above:]
        sort = (
            sorts[row],
            is_hidden("/".join(path), source),
            min(len(below), 3),
            below[0] if below and below[0].lower() in splits else None,
            mapped_folder(below, options.split_map or {}),
        )
        for depth, folder in enumerate((below[:1], below[:2], below)):
            if len(known := seen[sort, depth]) < _FOLDERS_OF_A_SORT and folder not in known:
                known.add(folder)
                keep[row] = True
    return firsts.filter(keep)


def _first_files(listing: pa.Table, options: PackOptions) -> pa.Table:
    """Return the first file of each sort in each folder."""
    folder, sort = _sorts_of_files(listing, options)
    names = pa.table({"kind": folder * (sort.max() + 1) + sort, "name": listing["name"]})
    first = names.group_by("kind", use_threads=False).aggregate([("name", "min")])["name_min"]
    return listing.filter(pc.is_in(listing["name"], first))


def _sorts_of_files(listing: pa.Table, options: PackOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return a number for each file's folder, and one for its extension, problem and visibility."""
    parent, base = columns.rsplit(listing["name"].combine_chunks(), "/")
    stem, ending = columns.rsplit(base, ".")
    ending = pc.if_else(stem.is_valid(), ending, "").dictionary_encode()
    telling = sorted({*extensions.taken(options), *extensions.RARE, *LIST_EXTENSIONS})
    numbers = pc.index_in(pc.utf8_lower(ending.dictionary), pa.array(telling, pa.large_string()))
    sort = (numbers.fill_null(-1).to_numpy().astype(np.int64) + 1)[ending.indices.to_numpy()]
    sort += (len(telling) + 1) * (2 * columns.codes(listing["problem"])[0].astype(np.int64) + 2)
    sort += (len(telling) + 1) * columns.flags(pc.starts_with(base, "."))
    return parent.fill_null("").dictionary_encode().indices.to_numpy().astype(np.int64), sort


@dataclass(frozen=True)
class FolderReader:
    options: PackOptions
    folder: str
    answers: Answers
    outline: Inventory  # without its table. It has the roles and the warnings

    def inventories(self, listing: pa.Table) -> Iterator[Inventory]:
        yield inventory_of(listing, self.options, self.folder, self.answers)

    def joined(self, inventories: Sequence[Inventory]) -> Inventory:
        ignored = sum((Counter(one.ignored) for one in inventories), Counter[str]())
        warnings = list(self.outline.warnings)
        if self.answers["mixed extensions"]:  # the outline's warning counts only its own files
            rare = {name: n for name, n in ignored.items() if name[1:] in extensions.RARE}
            warnings[0] = extensions.left_out(rare, self.options)
        return replace(self.outline, ignored=dict(sorted(ignored.items())), warnings=warnings)
