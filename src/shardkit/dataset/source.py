"""Datasets and views as the source of a pack. Their records are the images, read in place.

A repack, a merge and a view are one case: some splits are joined, the options that update and
select are applied as views of that, and its table says where each image lies.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.dataset import choosing
from shardkit.dataset.contents import Contents, Stored
from shardkit.dataset.mixing import Joined
from shardkit.dataset.views import SETS_COLUMN, Relabelled, Selected, digest_of
from shardkit.errors import UsageError
from shardkit.format.annotation_columns import FRAME, measured
from shardkit.format.keys import ANY_SPLIT, LABEL_SETS, META_PREFIX
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.reading.key_tables import stored_exclusions
from shardkit.reading.shards import Shards
from shardkit.sources import columns
from shardkit.sources.base import LIST_OPTIONS, Inventory, check_count, refuse_options
from shardkit.sources.lists.cells import joined
from shardkit.storage import escape_name, is_remote, open_store
from shardkit.text import counted, some

_COLUMNS = ["key", "size", "version", "label", "group", "path", "offset", "note", "dataset"]


class Part(NamedTuple):
    """Records that go into one split, with `prefix` before their keys."""

    split: str
    contents: Contents
    prefix: str = ""


def parts_of(datasets: Mapping[str, Manifest], options: PackOptions) -> list[Part]:
    """Return every split of these datasets, which are given by their locations."""
    names = options.key_prefixes
    if names is not None and len(names) != len(datasets):
        raise UsageError(f"--key-prefixes needs a name for each of the {len(datasets)} datasets.")
    prefixes = [name.rstrip("/") + "/" for name in names] if names else [""] * len(datasets)
    return [
        Part(split, Stored(Shards(open_store(root, options.access), manifest, split)), prefix)
        for (root, manifest), prefix in zip(datasets.items(), prefixes, strict=True)
        for split in manifest.splits
    ]


def open_dataset_source(
    parts: Sequence[Part], options: PackOptions, given: PackOptions, *, whole: bool
) -> DatasetSource:
    """`whole` says that the parts are all the splits of one dataset."""
    labels = ["labels"] * (given.labels != "none")  # its records lie in no folders
    unused = {*LIST_OPTIONS, "image_root", "extensions", "split_map", *labels}
    of_update = {"encoding", "label_column"} if given.update else set()
    refuse_options(given, sorted(unused - of_update), "dataset")
    check_count(sum(part.contents.count for part in parts))
    origins = [origin for part in parts for origin in part.contents.origins]
    root = _common_root(list(dict.fromkeys(origin.store.url for origin in origins)))
    identities = [(part.split, part.contents.identity, part.prefix) for part in parts]
    signature = origins[0].manifest.id if whole else digest_of(identities)
    return DatasetSource(root, options, tuple(parts), signature)


def _common_root(locations: Sequence[str]) -> str:
    """Return the folder that holds all the datasets, since a commit's paths share one root."""
    if len(locations) == 1:
        return locations[0]
    if not any(map(is_remote, locations)):
        return os.path.commonpath(locations)
    names = [location.removeprefix("gs://") for location in locations]
    if all(map(is_remote, locations)) and (common := posixpath.commonpath(names)):
        return "gs://" + common
    raise UsageError(
        f"One pack reads from this machine or from one bucket, and these datasets lie apart: "
        f"{some(locations)}. Pack one, and add the others with --append."
    )


@dataclass(frozen=True)
class DatasetSource:
    root: str
    options: PackOptions
    splits: tuple[Part, ...]
    content: str
    kind = "dataset"

    def signature(self) -> str:
        return self.content

    def parts(self, count: int) -> list[Any]:
        return []  # `inventory` reads the indexes itself, in threads

    def list_part(self, part: Any) -> pa.Table:
        return pa.table({})

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        found = Inventory(pa.table({}), roles={"split": "the source dataset"})
        contents, splits = self._chosen(found)
        found.meta = self._meta_types(contents, known_meta)
        meta = [META_PREFIX + name for name in found.meta] + [SETS_COLUMN] * contents.multi_label
        table = self._under_root(contents.table(_COLUMNS + meta)).append_column("split", splits)
        if len(contents.origins) > 1:
            _refuse_repeats(table)
        found.exclusions = self._exclusions(contents, table["key"])
        found.table = table.drop_columns(["label"] + [SETS_COLUMN] * contents.multi_label)
        if self.options.labels != "none":
            _refuse_partly_labelled(table)
            name = "labels" if contents.multi_label else "label"
            found.table = found.table.append_column(name, self._label_names(contents, table))
            found.classes = None if self.options.label_pattern else list(contents.classes)
            found.roles["label"] = "the source dataset"
        return found

    def _chosen(self, found: Inventory) -> tuple[Contents, pa.Array]:
        """Return the records to pack and the split of each. Notes for the user go into `found`."""
        options, parts = self.options, self.splits
        contents: Contents = Joined([p.contents for p in parts], None, [p.prefix for p in parts])
        if contents.weights:
            found.warnings.append("A dataset holds no weights: each record is packed once.")
        names = list(dict.fromkeys(part.split for part in parts))
        splits = np.repeat([names.index(p.split) for p in parts], [p.contents.count for p in parts])
        if options.update:
            from shardkit.dataset.updates import read_changes, update

            sheet = read_changes(options.update, options)
            contents, found.updated, warnings = update(
                contents, sheet, columns.named(splits, names), options.label_column
            )
            found.warnings += warnings
        if options.keep_classes:
            numbers = choosing.of_classes(contents, options.keep_classes)
            contents, splits = Selected(contents, numbers), splits[numbers]
        if options.share:
            numbers = choosing.sample(contents, options.share, options.seed or 0, splits)
            contents, splits = Selected(contents, numbers), splits[numbers]
        if options.renumber:
            kept = list(dict.fromkeys(options.keep_classes or ()))
            contents = Relabelled(contents, kept, contents.multi_label)
        if not contents.count:
            raise UsageError("No record is chosen, so there is nothing to pack.")
        counts = np.bincount(splits, minlength=len(names))
        if emptied := [name for name, count in zip(names, counts, strict=True) if not count]:
            found.warnings.append(f"No record of {some(emptied, 9)} is chosen, so it is left out.")
        return contents, columns.named(splits, names)

    def _under_root(self, table: pa.Table) -> pa.Table:
        """Make each path relative to the root, where it was relative to its own dataset."""
        numbers, locations = columns.codes(table["dataset"])
        table = table.drop_columns("dataset")
        if locations == [self.root]:
            return table
        folders = [escape_name(os.fsencode(its[len(self.root) :].strip("/"))) for its in locations]
        folder = columns.named(numbers, [name and name + "/" for name in folders])
        return columns.with_column(table, "path", joined(folder, table["path"]).dictionary_encode())

    def _label_names(self, contents: Contents, table: pa.Table) -> Any:
        options, classes = self.options, list(contents.classes)
        if not contents.multi_label:
            names = columns.named(table["label"].to_numpy(), classes)
            if options.label_pattern:
                return columns.extract(names if classes else table["key"], options.label_pattern)
            return names
        if not options.multi_label:
            raise UsageError(
                f"{self.root} has several labels for an image, and the destination has one. Pack "
                "it into a new folder, or add it without labels with --labels none."
            )
        sets = table[SETS_COLUMN].combine_chunks()
        names = columns.named(sets.values.to_numpy(), classes)
        if options.label_pattern:
            names = columns.extract(names, options.label_pattern).combine_chunks()
        texts = names.cast(pa.large_string())
        return pa.ListArray.from_arrays(sets.offsets, texts, mask=sets.is_null())

    def _exclusions(self, contents: Contents, stored: pa.ChunkedArray) -> set[tuple[str, str]]:
        """Return what --exclude kept out of the sources, which must stay out of their repack."""
        divided = self.options.split or self.options.split_name or moves_records(self.splits)
        datasets = {origin.store.url: origin for origin in contents.origins}.values()
        entries = {
            (ANY_SPLIT if divided else split, key)
            for origin in datasets
            for split, key in stored_exclusions(origin.store, origin.manifest.commits)
        }
        if not entries:
            return entries
        named = pa.array([key for _, key in entries], pa.large_string())
        present = set(stored.filter(pc.is_in(stored, named)).to_pylist())
        return {entry for entry in entries if entry[1] not in present}

    def _meta_types(self, contents: Contents, known: Mapping[str, str]) -> dict[str, str]:
        types, chosen = contents.meta_types, self.options.meta_columns
        if chosen is None:
            chosen = list(types)
        elif [name.lower() for name in chosen] == ["none"] and set(chosen).isdisjoint(types):
            return {}
        if FRAME not in chosen and set(chosen) & set(measured(types)):
            chosen = [*chosen, FRAME]  # or the boxes could not follow a change of size
        for name in chosen:
            if name not in types:
                raise UsageError(f"{self.root} has no meta column {name}: {some(types, 9)}.")
            if known.get(name, types[name]) != types[name]:
                raise UsageError(
                    f"The meta column {name} is {types[name]} in the source and "
                    f"{known[name]} in the dataset. Leave it out with --meta-columns."
                )
        return {
            name: types[name] for name in chosen if name != LABEL_SETS or not contents.multi_label
        }


def moves_records(parts: Sequence[Part]) -> bool:
    """Say whether any record goes into a split of another name than the one it is stored in."""
    return any(origin.split != part.split for part in parts for origin in part.contents.origins)


def _refuse_partly_labelled(table: pa.Table) -> None:
    """A stored split has a label for every record or for none, so a pack would skip the rest."""
    numbers, splits = columns.codes(table["split"])
    labelled = table["label"].to_numpy() >= 0
    if (bare := np.isin(numbers, np.unique(numbers[labelled])) & ~labelled).any():
        first = numbers[bare.argmax()]
        keys = table["key"].filter(bare & (numbers == first))
        raise UsageError(
            f"The split {splits[first]} would have {counted(len(keys), 'record')} without a label "
            f"beside labelled ones: {some(keys[:4].to_pylist())}. Label them, pack them as another "
            "split, or leave them out with --keep-classes or select(classes=view.classes)."
        )


def _refuse_repeats(table: pa.Table) -> None:
    for split in columns.codes(table["split"])[1]:
        keys = table["key"].filter(pc.equal(table["split"], split))
        if pc.count_distinct(keys).as_py() < len(keys):
            counts = pc.value_counts(keys)
            twice = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
            raise UsageError(
                f"Keys would be in {split} more than once ({len(twice):,} in all): "
                f"{some(twice[:4].to_pylist())}. Tell the datasets apart with --key-prefixes a,b "
                'or mix({"a": a, "b": b}), or select the repeats away.'
            )
