"""A dataset and its splits. Opening one reads only the manifest and loads no Arrow or NumPy."""

from __future__ import annotations

import inspect
import operator
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property, wraps
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, SupportsIndex, TypeVar

from shardkit.errors import DamagedDataset, UsageError
from shardkit.format.manifest import Manifest
from shardkit.loading.options import DataLoaderOptions, LoaderOptions, TfOptions
from shardkit.reading.manifests import load_manifest
from shardkit.reading.record import Record
from shardkit.storage import Access, Store, open_store

if TYPE_CHECKING:
    from shardkit.loading.loader import Loader
    from shardkit.loading.torch_dataset import TorchDataset
    from shardkit.loading.torch_loader import DataLoader
    from shardkit.loading.windows import StoredRecords
    from shardkit.reading.key_tables import KeyFinder
    from shardkit.reading.shards import Shards

P = ParamSpec("P")
Given = TypeVar("Given")
Reader = TypeVar("Reader")


def _taking(
    declared: Callable[P, Given],
) -> Callable[[Callable[[Split, Given], Reader]], Callable[Concatenate[Split, P], Reader]]:
    """Give a method the arguments of an options class, which it receives as one checked object."""

    def decorate(
        method: Callable[[Split, Given], Reader],
    ) -> Callable[Concatenate[Split, P], Reader]:
        @wraps(method)
        def taking(self: Split, /, *args: P.args, **options: P.kwargs) -> Reader:
            return method(self, declared(*args, **options))

        own = inspect.signature(method)
        shown = [own.parameters["self"], *inspect.signature(declared).parameters.values()]
        vars(taking)["__signature__"] = own.replace(parameters=shown)  # for help() and editors
        return taking

    return decorate


class Split:
    """The records of one split, in stored order. Every read is checked against its checksum.

    It can be pickled and shared by threads, so it serves as a map-style dataset for torch and as
    a data source for Grain.
    """

    def __init__(self, store: Store, manifest: Manifest, name: str) -> None:
        self.name = name
        self._store = store
        self._manifest = manifest
        self._starts = [0, *accumulate(shard.records for shard in manifest.splits[name])]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Record]:
        shards = self._shards
        with closing(shards.all_blocks()) as blocks, closing(shards.read(blocks)) as runs:
            for records in runs:
                yield from records

    def __getitem__(self, position: SupportsIndex) -> Record:
        starts, row = self._starts, operator.index(position)
        if row < 0:
            row += starts[-1]
        if not 0 <= row < starts[-1]:
            raise IndexError(f"{self.name} has {len(self):,} records and none at {position}.")
        shard = bisect_right(starts, row) - 1
        return self._shards.record(shard, row - starts[shard])

    def __contains__(self, key: str) -> bool:
        # Without this, Python would read the whole split to compare each record with the key.
        return self._locate(key) is not None

    def get(self, key: str) -> Record | None:
        """Return the record with this key, or None if the split has none."""
        place = self._locate(key)
        return place and self._shards.record(*place)

    @_taking(LoaderOptions)
    def loader(self, options: LoaderOptions) -> Loader:
        """Return this rank's batches of an epoch. Every rank gets equally many.

        `rank` and `world_size` are detected unless given. `remainder="drop"` leaves out less than
        one global batch; "pad" gives every record once and marks the padding. `memory` is the
        budget for records being shuffled and read ahead. With `image_size`, images are decoded to
        uint8 (batch, height, width, RGB), in `threads` or on a "cuda" `device`. `transform` is
        called with each as a PIL image, and its results are stacked.
        """
        from shardkit.loading.feed import Feed
        from shardkit.loading.loader import Loader

        return Loader(Feed(self._records, options))

    @_taking(DataLoaderOptions)
    def dataloader(self, options: DataLoaderOptions) -> DataLoader:
        """Return a torch DataLoader of `(images, labels)`, whose passes are successive epochs.

        It takes the arguments of `loader`, and `num_workers`, `pin_memory` and the like. Decoded
        images are (batch, RGB, height, width). With `as_dict`, it gives every field of a Batch.
        """
        from shardkit.loading.torch_loader import dataloader

        return dataloader(self._records, options)

    @_taking(LoaderOptions)
    def to_torch(self, options: LoaderOptions) -> TorchDataset:
        """Return the loader as an IterableDataset, for `DataLoader(dataset, batch_size=None)`.

        Batches hold tensors, and decoded images are (batch, RGB, height, width). `memory` and
        `threads` are for each of the DataLoader's workers.
        """
        from shardkit.loading.feed import Feed
        from shardkit.loading.torch_dataset import TorchDataset

        return TorchDataset(Feed(self._records, options))

    @_taking(TfOptions)
    def to_tf_dataset(self, options: TfOptions) -> Any:
        """Return this rank's batches as a tf.data.Dataset of known cardinality.

        Elements are (images, labels), with weights of 0 for padding as a third under "pad", or with
        `as_dict` the fields of a Batch. `seed` and `epoch` choose the rank's share of the records,
        and each pass shuffles that share anew.
        """
        from shardkit.loading.tf_dataset import tf_dataset

        return tf_dataset(self._records, options)

    def __repr__(self) -> str:
        # Grain stores this in its checkpoints, so it holds no address and no path.
        return f"Split({self._manifest.id}, version {self._manifest.version}, {self.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self._store, self._manifest, self.name)

    def _locate(self, key: str) -> tuple[int, int] | None:
        if not isinstance(key, str):
            raise UsageError(f'A key is a string such as "owl/7.jpg", not {key!r:.80}.')
        try:
            shard = self._finder.shard_of(key)
        except DamagedDataset:  # a repair may have written the key table again
            from shardkit.reading.shards import repaired

            self._manifest = repaired(self._store, self._manifest)
            self.__dict__.pop("_finder", None)
            shard = self._finder.shard_of(key)
        return None if shard is None else (shard, self._shards.row_of(shard, key))

    @cached_property
    def _shards(self) -> Shards:
        from shardkit.reading.shards import Shards

        return Shards(self._store, self._manifest, self.name, follow_repairs=True)

    @cached_property
    def _records(self) -> StoredRecords:
        from shardkit.loading.windows import StoredRecords

        return StoredRecords(self._shards)

    @cached_property
    def _finder(self) -> KeyFinder:
        from shardkit.reading.key_tables import KeyFinder

        return KeyFinder(self._store, self._manifest.commits, self.name)


class Dataset(Mapping[str, Split]):
    """One version of a dataset: its splits by name. Later appends do not change it."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.path = store.url
        self.version = manifest.version
        self.classes = list(manifest.classes)
        self.meta_types = dict(manifest.meta)
        self._splits = {name: Split(store, manifest, name) for name in manifest.splits}

    def __getitem__(self, name: str) -> Split:
        if name not in self._splits:
            raise KeyError(f"{self.path} has no split {name}. It has: {', '.join(self._splits)}.")
        return self._splits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(split):,}" for name, split in self._splits.items())
        return f"Dataset({self.path}, version {self.version}, {sizes})"


def open_dataset(
    path: str | os.PathLike[str],
    *,
    version: int | None = None,
    anonymous: bool = False,
    billing_project: str | None = None,
) -> Dataset:
    """Open a folder or gs:// prefix that `pack` wrote: the latest commit, or `version`."""
    store = open_store(path, Access(anonymous, billing_project))
    manifest = load_manifest(store)
    return Dataset(store, manifest if version is None else manifest.at(version))
