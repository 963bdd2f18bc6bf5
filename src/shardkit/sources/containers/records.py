"""Parquet files with images in them, and the TFRecords of other tools, as the source.

A record's key is its file name, if all records have one of their own. Otherwise it is its place,
as in `train-00003/000017.jpg`. The names of the files give the splits, unless a field does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources import columns
from shardkit.sources.base import Inventory, refuse_options
from shardkit.sources.containers import fields, names, parquet, tfrecords
from shardkit.sources.containers.listing import Containers
from shardkit.sources.containers.members import replaced, rows_of, with_places
from shardkit.sources.lists.cells import TEXT, Column, all_match, joined, trimmed
from shardkit.sources.lists.roles import role_of
from shardkit.storage import relative_to
from shardkit.storage.threads import map_ahead
from shardkit.text import some

Fields = dict[str, Column]

_NAMES = (
    fields.FILE_NAME, "image/filename", "file_name", "filename", "image_name", "path", "key",
    "__key__", "image_id", "image/source_id", "id",
)  # fmt: skip
_LABEL = "image/class/label"
# These describe the encoded image, which a pack may convert. Each record has them anew.
_DERIVED = tuple(f"image/{n}" for n in ("height", "width", "channels", "colorspace", "format"))
_ONE_VALUE = r'\[(?:"(?:[^"\\]|\\.)*"|[^",]+)\]'


class RecordsSource:
    kind = "records"

    def __init__(self, containers: Containers, options: PackOptions, given: PackOptions) -> None:
        self.containers, self.options = containers, options
        self._is_parquet = names.format_of(containers.files[0]) == "parquet"
        unused = ("columns", "loose_paths", "archive_folders", "encoding")
        refuse_options(given, unused, "file of records")
        self.root = options.image_root or containers.folder
        if relative_to(containers.folder, self.root) is None:
            raise UsageError(f"{containers.files[0]} lies outside --image-root {self.root}.")
        self.signature = containers.signature
        self.parts, self.list_part = containers.parts, containers.list_part

    def by_key(self) -> pa.Table:
        """List the members in this process, under each key that a pack may have given them."""
        members = self.containers.listing()
        if not len(members):
            return members
        found = self._fields(members, {})[0]
        keys = [self._places(members)]
        keys += [self._names(found[name], name) for name in filter(None, [self._name_field(found)])]
        return pa.concat_tables(replaced(members, "name", column) for column in keys)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        members, options = self.containers.joined(listings), self.options
        if not len(members):
            return Inventory(members)
        numbers = members["name"].cast(pa.int64()).to_numpy() + 1
        found, warnings = self._fields(members, known_meta)
        keys, origin = self._keys(members, found, known_meta)
        members = replaced(members, "name", keys).drop_columns("text")
        members = members.append_column("text", pa.nulls(len(members), pa.large_binary()))
        by_files = self._add_splits(found, members["file"])

        sheet = fields.sheet_of(members, found, self.containers.names(), numbers)
        options = replace(options, label_column=self._label_field(found))
        roles = fields.roles_in(sheet, options)
        inventory = fields.inventory_of(members, sheet, roles, options, known_meta)
        if len(roles.labels) == 1 and not (options.label_pattern or inventory.classes):
            self._name_classes(inventory, roles.labels[0])
        inventory.table = with_places(inventory.table, members, rows_of(inventory.table))
        inventory.roles["path"] = origin
        inventory.roles |= {"split": "the names of the files"} if by_files else {}
        inventory.warnings += warnings + names.incomplete_sets(self.containers.names())
        if options.dry_run:
            self.containers.add_forecast(inventory)
        return inventory

    def _fields(self, members: pa.Table, known_meta: Mapping[str, str]) -> tuple[Fields, list[str]]:
        found, warnings = fields.fields_in(members)
        if self._is_parquet:
            return found, warnings
        # Every feature is a list. One that has a value for each object stays so, however short.
        for name, column in found.items():
            is_list = known_meta.get(name, "").startswith("list") or "object" in name
            if not is_list and all_match(column.values, _ONE_VALUE):
                found[name] = Column(pc.utf8_slice_codeunits(column.values, 1, -1), "json")
        asked = self.options.meta_columns or ()
        return {n: c for n, c in found.items() if n not in _DERIVED or n in asked}, warnings

    def _name_field(self, found: Fields) -> str | None:
        if not (given := self.options.path_column):
            return next((name for name in _NAMES if name in found and not found[name].empty), None)
        if given not in found and given != "none":
            raise UsageError(
                f"--path-column: the records have no field {given!r}. Choose from "
                f"{some(map(repr, found), 20)}, or give none to have their places as keys."
            )
        return given if given in found else None

    def _keys(
        self, members: pa.Table, found: Fields, known_meta: Mapping[str, str]
    ) -> tuple[Any, str]:
        """Return the keys and their origin. A field that gives them is taken out of `found`."""
        options, name = self.options, self._name_field(found)
        # An append must choose as the first pack did, or it would store every image again.
        if name and (options.path_column or name not in known_meta):
            keys = self._names(found[name], name)
            if pc.count_distinct(keys).as_py() == len(keys):
                del found[name]
                return keys, f"field {name!r}"
            if options.path_column or options.append:
                counts = columns.tally(keys)
                fault = (
                    "is blank"
                    if keys.null_count
                    else f"repeats {max(counts, key=counts.__getitem__)}"
                )
                raise UsageError(
                    f"The field {name!r} {fault}, so it cannot give the keys. Give --path-column "
                    "another field, or none to have each record's place as its key."
                )
        return self._places(members), "each record's file and number"

    def _names(self, column: Column, name: str) -> Any:
        texts = trimmed(column.as_text(name))
        tidied = (
            [(t and names.tidy(t)) or None for t in p.to_pylist()] for p in columns.slices(texts)
        )
        keys = pa.chunked_array([pa.array(part, TEXT) for part in tidied], TEXT)
        above = relative_to(self.containers.folder, self.root)
        return joined(f"{above}/", keys) if above else keys

    def _places(self, members: pa.Table) -> Any:
        stems = list(map(names.without_ending, self.containers.names(self.root)))
        if len(set(stems)) < len(stems):  # a.tfrecord and a.tfrecord.gz would share their keys
            stems = self.containers.names(self.root)
        files = pa.array(stems, TEXT)
        return joined(
            files.take(members["file"]), "/", pc.utf8_lpad(members["name"], 6, "0"), ".jpg"
        )

    def _add_splits(self, found: Fields, file: Any) -> bool:
        """Add the split that each record's file names, unless a field or a flag says it."""
        options, containers = self.options, self.containers
        if options.split_name or options.split_column or "split" in map(role_of, found):
            return False
        if splits := names.splits_named(containers.names(), containers.folder):
            found["split"] = Column(pa.chunked_array([pa.array(splits, TEXT)]).take(file), "text")
        return bool(splits)

    def _label_field(self, found: Fields) -> str | None:
        """Return the field of labels where its name does not tell, but its format does."""
        options = self.options
        if options.label_column or options.labels or options.label_pattern:
            return options.label_column
        if "label" in map(role_of, found):
            return None
        if _LABEL in found:
            return _LABEL
        named = [name for name in found if self._classes(self.containers.files[0], name)]
        if len(named) > 1:
            raise UsageError(
                f"More than one field could be the label: {some(map(repr, named), 20)}. Choose one "
                "with --label-column, or give --labels none. The others are kept as meta."
            )
        return next(iter(named), None)

    def _classes(self, file: str, field: str) -> list[str] | None:
        if self._is_parquet:
            return parquet.class_names(file, self.containers.reading).get(field)
        return tfrecords.class_names(file, self.containers.reading, field)

    def _name_classes(self, found: Inventory, field: str) -> None:
        """Replace numbers by the names that the files give them, and keep that order of classes."""
        files = self.containers.files
        if not self._is_parquet:  # their names are in one file a folder
            files = list({file.rpartition("/")[0]: file for file in files}.values())
        classes, *others = map_ahead(partial(self._classes, field=field), files, threads=8)
        for file, other in zip(files[1:], others, strict=True):
            if other != classes:
                raise UsageError(
                    f"{files[0]} and {file} name the classes of {field!r} differently. Pack one, "
                    "and add the other with --append, which joins classes by name."
                )
        column = "labels" if self.options.multi_label else "label"
        if not classes or column not in found.table.column_names:
            return
        counts = Counter(classes)  # ImageNet has two cranes: a bird and a machine
        classes = [f"{name} ({n})" if counts[name] > 1 else name for n, name in enumerate(classes)]
        values = found.table[column].combine_chunks()
        if column == "label":
            named = _by_name(values, classes, field)
        else:
            items = _by_name(values.values, classes, field).cast(TEXT)
            named = pa.ListArray.from_arrays(values.offsets, items, mask=values.is_null())
        found.table, found.classes = columns.with_column(found.table, column, named), classes


def _by_name(labels: Any, classes: list[str], field: str) -> pa.DictionaryArray:
    numbers, spellings = columns.codes(labels)
    positions = {str(number): number for number in range(-1, len(classes))}  # -1 is no label
    if odd := [spelling for spelling in spellings if spelling not in positions]:
        raise ShardkitError(
            f"The field {field!r} has {some(odd)}, but the source names only the classes 0 to "
            f"{len(classes) - 1:,}. Give another --label-column, or --label-pattern '(.+)' to take "
            "the labels as they are."
        )
    return columns.named(np.array([*map(positions.get, spellings), -1])[numbers], classes)
