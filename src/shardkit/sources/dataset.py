"""Another shardkit dataset as the source. Its records are the images, found by their indexes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import DamagedDataset, UsageError
from shardkit.format.keys import ANY_SPLIT, LABEL_SETS, META_PREFIX
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.reading.key_tables import check_key_tables, commit_keys, stored_exclusions
from shardkit.reading.manifests import load_manifest
from shardkit.reading.shards import Shards
from shardkit.sources import columns
from shardkit.sources.base import LIST_OPTIONS, Inventory, check_count, refuse_options
from shardkit.storage import Store, open_store
from shardkit.text import some

_SHARDS_PER_PART = 64
_ORDER = [("key", "ascending"), ("split", "ascending")]


def open_dataset_source(
    root: str, manifest: Manifest, options: PackOptions, given: PackOptions
) -> DatasetSource:
    labels = ["labels"] * (given.labels != "none")  # its records lie in no folders
    refuse_options(
        given, (*LIST_OPTIONS, "image_root", "extensions", "split_map", *labels), "dataset"
    )
    return DatasetSource(root, options, manifest.id, manifest.version)


@dataclass(frozen=True)
class DatasetSource:
    root: str
    options: PackOptions
    dataset: str
    version: int
    kind = "dataset"

    def signature(self) -> str:
        return self.dataset

    def parts(self, count: int) -> list[Any]:
        splits = self._manifest().splits
        check_count(sum(shard.records for shards in splits.values() for shard in shards))
        return [
            (split, range(start, min(start + _SHARDS_PER_PART, len(shards))))
            for split, shards in splits.items()
            for start in range(0, len(shards), _SHARDS_PER_PART)
        ]

    def list_part(self, part: Any) -> pa.Table:
        split, numbers = part
        shards = Shards(self._store(), self._manifest(), split)
        return pa.concat_tables(_records(shards, number) for number in numbers)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        manifest, options = self._manifest(), self.options
        table = pa.concat_tables(listings)
        types = self._meta_types(manifest, known_meta)
        if multi_label := manifest.multi_label:
            types[LABEL_SETS] = manifest.meta[LABEL_SETS]
        if types:
            table = table.sort_by(_ORDER)
            stored = self._meta_rows(manifest, types)
            if not stored["key"].equals(table["key"]):
                raise DamagedDataset(
                    f"{self.root}: its key tables and indexes disagree. Verify it."
                )
            for name in types:
                table = table.append_column(META_PREFIX + name, stored[META_PREFIX + name])

        label = columns.named(table["label"].to_numpy(), manifest.classes)
        table = table.drop_columns("label")
        exclusions = self._exclusions(manifest, table["key"])
        if multi_label:
            sets = table[META_PREFIX + LABEL_SETS].combine_chunks()
            label = columns.named(sets.values.to_numpy(), manifest.classes)
            table = table.drop_columns(META_PREFIX + LABEL_SETS)
            del types[LABEL_SETS]
        roles = {"split": "the source dataset"}
        if options.labels == "none":
            return Inventory(table, meta=types, exclusions=exclusions, roles=roles)
        if multi_label and not options.multi_label:
            raise UsageError(
                f"{self.root} has several labels for an image, and the destination has one. Pack "
                "it into a new folder, or add it without labels with --labels none."
            )
        if options.label_pattern:
            label = columns.extract(
                label if manifest.classes else table["key"], options.label_pattern
            )
        classes = None if options.label_pattern else manifest.classes
        if multi_label:
            names = pa.chunked_array(label).combine_chunks() if options.label_pattern else label
            label = pa.ListArray.from_arrays(
                sets.offsets, names.cast(pa.large_string()), mask=sets.is_null()
            )
        table = table.append_column("labels" if multi_label else "label", label)
        roles["label"] = "the source dataset"
        return Inventory(table, meta=types, classes=classes, exclusions=exclusions, roles=roles)

    def _exclusions(self, manifest: Manifest, stored: pa.ChunkedArray) -> set[tuple[str, str]]:
        """Return what --exclude kept out of the source, which must stay out of its repack."""
        divided = self.options.split or self.options.split_name
        entries = {
            (ANY_SPLIT if divided else split, key)
            for split, key in stored_exclusions(self._store(), manifest.commits)
        }
        if not entries:
            return entries
        named = pa.array([key for _, key in entries], pa.large_string())
        present = set(stored.filter(pc.is_in(stored, named)).to_pylist())
        return {entry for entry in entries if entry[1] not in present}

    def _meta_types(self, manifest: Manifest, known: Mapping[str, str]) -> dict[str, str]:
        chosen = manifest.meta if self.options.meta_columns is None else self.options.meta_columns
        if [name.lower() for name in chosen] == ["none"] and set(chosen).isdisjoint(manifest.meta):
            return {}
        for name in chosen:
            if name not in manifest.meta:
                raise UsageError(
                    f"{self.root} has no meta column {name}: {some(manifest.meta, 9)}."
                )
            if known.get(name, manifest.meta[name]) != manifest.meta[name]:
                raise UsageError(
                    f"The meta column {name} is {manifest.meta[name]} in the source and "
                    f"{known[name]} in the dataset. Leave it out with --meta-columns."
                )
        return {name: manifest.meta[name] for name in chosen}

    def _meta_rows(self, manifest: Manifest, types: Mapping[str, str]) -> pa.Table:
        wanted = ["key", "split", *(META_PREFIX + name for name in types)]
        check_key_tables(store := self._store(), manifest.commits)
        tables = [
            rows.filter(rows["shard"].is_valid()).drop_columns("shard")
            for commit in manifest.commits
            for rows in commit_keys(store, commit, [*wanted, "shard"])
        ]
        return pa.concat_tables(tables, promote_options="default").sort_by(_ORDER)

    def _store(self) -> Store:
        return open_store(self.root, self.options.access)

    def _manifest(self) -> Manifest:
        return load_manifest(self._store()).at(self.version)


def _records(shards: Shards, number: int) -> pa.Table:
    index = shards.table(number, ["content_hash", "group", "note"])
    digests = np.frombuffer(index["content_hash"].chunk(0).buffers()[1], "<i8", 2 * len(index))
    return pa.table(
        {
            "key": index["key"].cast(pa.large_string()),
            "size": index["image_length"],
            "version": digests[::2],  # half of the content hash, so that each read is checked
            "split": pa.repeat(shards.split, len(index)),
            "label": index["label"],
            "group": index["group"].cast(pa.large_string()),
            "path": pa.repeat(shards.name(number), len(index)).dictionary_encode(),
            "offset": index["image_offset"],
            "note": index["note"].dictionary_encode(),
        }
    )
