"""Datasets, splits and views. Opening one reads only the manifest, and loads no Arrow or NumPy."""

from __future__ import annotations

import inspect
import operator
import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, wraps
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, SupportsIndex, TypeVar

from shardkit.errors import UsageError
from shardkit.format.manifest import Manifest
from shardkit.loading.options import DataLoaderOptions, LoaderOptions, Options, TfOptions, whole
from shardkit.loading.state import MAX_SEED
from shardkit.reading.manifests import load_manifest
from shardkit.reading.record import Record
from shardkit.storage import Access, Store, open_store

if TYPE_CHECKING:
    import pyarrow as pa

    from shardkit.dataset.contents import Contents
    from shardkit.loading.loader import Loader
    from shardkit.loading.records import Records
    from shardkit.loading.torch_dataset import TorchDataset
    from shardkit.loading.torch_loader import DataLoader
    from shardkit.reading.shards import Shards

P = ParamSpec("P")
Given = TypeVar("Given")
Reader = TypeVar("Reader")
Chosen = TypeVar("Chosen", bound=Options)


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


class Split(ABC):
    """Records in stored order: a split of a dataset, or a view. Every read is checked.

    It can be pickled and shared by threads, so it serves as a map-style dataset for torch and as
    a data source for Grain.
    """

    name: str

    @property
    @abstractmethod
    def contents(self) -> Contents:
        """What it holds. This is for shardkit's own modules."""

    @property
    def classes(self) -> list[str]:
        """The class names. A label is a position in this list."""
        return list(self.contents.classes)

    @property
    def meta_types(self) -> dict[str, str]:
        return dict(self.contents.meta_types)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Record]: ...

    @abstractmethod
    def _record(self, number: int) -> Record: ...

    def __getitem__(self, position: SupportsIndex) -> Record:
        number, count = operator.index(position), len(self)
        if not -count <= number < count:
            raise IndexError(f"{self.name} has {count:,} records and none at {position}.")
        return self._record(number % count)

    def __contains__(self, key: str) -> bool:
        # Without this, Python would read the whole split to compare each record with the key.
        return bool(self._numbers_of(key))

    def get(self, key: str) -> Record | None:
        """Return the record with this key, or None if the split has none."""
        numbers = self._numbers_of(key)
        if len(numbers) > 1:
            raise UsageError(
                f"{len(numbers)} sources of this mix have the key {key}. Name the sources, as in "
                'mix({"a": a, "b": b}), and their keys begin with a/ and b/.'
            )
        return self._record(numbers[0]) if numbers else None

    def _numbers_of(self, key: str) -> list[int]:
        if not isinstance(key, str):
            raise UsageError(f'A key is a string such as "owl/7.jpg", not {key!r:.80}.')
        return self.contents.numbers_of(key)

    # Views

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return key, label, width, height, group and the meta columns. Row i is `self[i]`.

        It reads indexes and key tables, and no image. `columns` names the only ones to return.
        """
        from shardkit.dataset.contents import shown_table

        return shown_table(self.contents, columns)

    def select(
        self,
        which: Any = None,
        *,
        classes: Iterable[str] | None = None,
        share: float | None = None,
        seed: int = 0,
        renumber: bool = False,
    ) -> Split:
        """Return a view of some of the records, each once and in stored order.

        `which` is a mask, positions, keys or a pyarrow expression over `table()`. Of those,
        `classes` keeps the named classes, and then `share` that part of each class. With
        `renumber`, labels count from 0 through `classes`, or else through the classes that remain.
        """
        from shardkit.dataset.choosing import select

        seed = whole("seed", seed, 0, MAX_SEED)
        return View(self.name, select(self.contents, which, classes, share, seed, renumber))

    def fold(self, number: int, *, of: int, seed: int = 0) -> tuple[Split, Split]:
        """Return views of the other folds, and of fold `number`, which counts from 0.

        Every fold has its part of each class, as far as that leaves each group in one fold.
        """
        from shardkit.dataset.choosing import fold

        of, seed = whole("of", of, 2), whole("seed", seed, 0, MAX_SEED)
        rest, held_out = fold(self.contents, whole("The fold", number, 0, of - 1), of, seed)
        return View(self.name, rest), View(self.name, held_out)

    def updated(
        self,
        changes: Any,
        *,
        encoding: str | None = None,
        anonymous: bool = False,
        billing_project: str | None = None,
    ) -> Split:
        """Return a view with other labels, groups or meta, from a list file or a table.

        Its column `key` names the records, and an empty cell leaves a value as it is. The other
        arguments say how to read a file.
        """
        from shardkit.dataset.updates import update_split
        from shardkit.options import PackOptions

        how = PackOptions(encoding=encoding, anonymous=anonymous, billing_project=billing_project)
        return View(self.name, update_split(self.contents, self.name, changes, how))

    # Readers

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

        return Loader(Feed(*self._weighted(options)))

    @_taking(DataLoaderOptions)
    def dataloader(self, options: DataLoaderOptions) -> DataLoader:
        """Return a torch DataLoader of `(images, labels)`, whose passes are successive epochs.

        It takes the arguments of `loader`, and `num_workers`, `pin_memory` and the like. Decoded
        images are (batch, RGB, height, width). With `as_dict`, it gives every field of a Batch.
        """
        from shardkit.loading.torch_loader import dataloader

        return dataloader(*self._weighted(options))

    @_taking(LoaderOptions)
    def to_torch(self, options: LoaderOptions) -> TorchDataset:
        """Return the loader as an IterableDataset, for `DataLoader(dataset, batch_size=None)`.

        Batches hold tensors, and decoded images are (batch, RGB, height, width). `memory` and
        `threads` are for each of the DataLoader's workers.
        """
        from shardkit.loading.feed import Feed
        from shardkit.loading.torch_dataset import TorchDataset

        return TorchDataset(Feed(*self._weighted(options)))

    @_taking(TfOptions)
    def to_tf_dataset(self, options: TfOptions) -> Any:
        """Return this rank's batches as a tf.data.Dataset of known cardinality.

        Elements are (images, labels), with weights of 0 for padding as a third under "pad", or with
        `as_dict` the fields of a Batch. Each pass has another order and other crops, and the first
        is the loader's `epoch`. See docs/tensorflow.md.
        """
        from shardkit.loading.tf_dataset import tf_dataset

        return tf_dataset(*self._weighted(options))

    def _weighted(self, options: Chosen) -> tuple[Records, Chosen]:
        """Move the loader's `weights` from its options into what it reads."""
        if options.weights is None:
            return self.contents, options
        from shardkit.dataset.choosing import weighted

        return weighted(self.contents, options.weights), replace(options, weights=None)

    def __repr__(self) -> str:
        # Grain stores this in its checkpoints, so it holds no address and no path.
        return "Split({}, version {}, {})".format(*self.contents.identity)


class StoredSplit(Split):
    """A split as it was packed. It reads records straight from its shards."""

    def __init__(self, store: Store, manifest: Manifest, name: str) -> None:
        self.name = name
        self._store = store
        self._manifest = manifest
        self._starts = [0, *accumulate(shard.records for shard in manifest.splits[name])]

    @cached_property
    def contents(self) -> Contents:
        from shardkit.dataset.contents import Stored

        return Stored(self._shards)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Record]:
        shards = self._shards
        with closing(shards.all_blocks()) as blocks, closing(shards.read(blocks)) as runs:
            for records in runs:
                yield from records

    def _record(self, number: int) -> Record:
        shard = bisect_right(self._starts, number) - 1
        return self._shards.record(shard, number - self._starts[shard])

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSplit, (self._store, self._manifest, self.name)

    @cached_property
    def _shards(self) -> Shards:
        from shardkit.reading.shards import Shards

        return Shards(self._store, self._manifest, self.name, follow_repairs=True)


class View(Split):
    """A split made from others, which holds no image of its own."""

    def __init__(self, name: str, contents: Contents) -> None:
        self.name, self._contents = name, contents

    @property
    def contents(self) -> Contents:
        return self._contents

    def __len__(self) -> int:
        return self._contents.count

    def __iter__(self) -> Iterator[Record]:
        from shardkit.dataset.views import all_records

        return all_records(self._contents)

    def _record(self, number: int) -> Record:
        from shardkit.dataset.views import records_of

        return next(records_of(self._contents, self._contents.one(number)))


def mix(splits: Iterable[Split] | Mapping[str, Split], weights: Any = None) -> Split:
    """Return a view of the records of several splits, with their classes joined by name.

    Without `weights`, an epoch has every record once. With a weight for each split, it is as long,
    and every stretch of it has those proportions. Given by name, as in `{"a": a, "b": b}`, the
    splits' keys begin with `a/` and `b/`.
    """
    from shardkit.dataset.choosing import checked_weights
    from shardkit.dataset.mixing import Joined

    named = splits if isinstance(splits, Mapping) and not isinstance(splits, Dataset) else None
    if named is not None:
        parts = list(named.values())
    elif isinstance(splits, Split | set | frozenset) or not isinstance(splits, Iterable):
        parts = []  # a set has another order in each rank
    else:
        parts = [*splits]
    if not parts or not all(isinstance(part, Split) for part in parts):
        raise UsageError(
            f'mix takes a list of splits, as in mix([a["train"], b["train"]]); not {splits!r:.80}.'
        )
    if weights is not None:
        if named and isinstance(weights, Mapping) and weights.keys() == named.keys():
            weights = [weights[name] for name in named]
        weights = checked_weights(weights, len(parts), "split").tolist()
        for number, (part, weight) in enumerate(zip(parts, weights, strict=True), 1):
            if weight and not len(part):
                raise UsageError(f"Source {number} has a weight and no records. Leave it out.")
    prefixes = [f"{name}/" for name in named] if named else [""] * len(parts)
    return View(parts[0].name, Joined([part.contents for part in parts], weights, prefixes))


class Dataset(Mapping[str, Split]):
    """One version of a dataset: its splits by name. Later appends do not change it."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.path = store.url
        self.version = manifest.version
        self.classes = list(manifest.classes)
        self.meta_types = dict(manifest.meta)
        self._splits = {name: StoredSplit(store, manifest, name) for name in manifest.splits}

    def __getitem__(self, name: str) -> Split:
        if name not in self._splits:
            raise KeyError(f"{self.path} has no split {name}. It has: {', '.join(self._splits)}.")
        return self._splits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the `table` of every split as one, with a first column `split`."""
        import pyarrow as pa

        tables = {name: split.table(columns) for name, split in self._splits.items()}
        return pa.concat_tables(
            table.add_column(0, "split", pa.repeat(name, len(table)))
            for name, table in tables.items()
        )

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
