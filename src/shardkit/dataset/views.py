"""Contents made of other contents. They stack, and none copies an image.

Each does its one thing twice: to the table that describes the records, and to the rows that a
reader gets. Its identity holds a digest of what it does, so a loader's state fits no other view.
"""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shardkit.dataset.contents import Contents, schema_of
from shardkit.errors import UsageError
from shardkit.format.example import decode_meta
from shardkit.format.keys import LABEL_SETS, META_PREFIX
from shardkit.loading.epoch import window_records
from shardkit.loading.hashing import Numbers
from shardkit.loading.records import Reading, Rows, compact, fork, places_in, spans_of
from shardkit.loading.weights import RecordWeights, Shares
from shardkit.reading.record import MultiLabelRecord, Record
from shardkit.storage import Traffic

SETS_COLUMN = META_PREFIX + LABEL_SETS
_ITERATION_BYTES = 32 << 20


def records_of(contents: Contents, rows: Rows) -> Iterator[Record]:
    labels = [None if label < 0 else label for label in rows.labels.tolist()]
    columns = labels, rows.widths.tolist(), rows.heights.tolist()
    kind = MultiLabelRecord if contents.multi_label else Record
    return map(kind, rows.keys, rows.images, *columns, rows.decoded_meta(contents.meta_types))


def all_records(contents: Contents) -> Generator[Record]:
    step, count = window_records(contents.spans, _ITERATION_BYTES), contents.count
    windows = (np.arange(start, min(start + step, count)) for start in range(0, count, step))
    reading = Reading(_ITERATION_BYTES, 1, False, Traffic(), Event())
    with closing(contents.read(windows, reading)) as reads:
        for rows in reads:
            yield from records_of(contents, rows)


def digest_of(*parts: Any) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        data = part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part).encode()
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


class _View:
    """All that a view takes over from the contents under it, until it says otherwise."""

    def __init__(self, inner: Contents, *does: Any) -> None:
        self.inner, self.origins = inner, inner.origins
        self.count, self.spans, self.weights = inner.count, inner.spans, inner.weights
        self.classes, self.meta_types = inner.classes, inner.meta_types
        self.multi_label = inner.multi_label
        below = inner.identity.split
        name = f"{below.partition(' ')[0]} (view {digest_of(below, type(self).__name__, *does)})"
        self.identity = inner.identity._replace(split=name)

    def numbers_of(self, key: str) -> list[int]:
        return self.inner.numbers_of(key)


class Selected(_View):
    """Some records, in stored order. It holds four bytes for each."""

    _numbers: NDArray[Any]

    def __init__(self, inner: Contents, numbers: NDArray[Any]) -> None:
        """`numbers` are distinct and rising."""
        if isinstance(inner, Selected):
            numbers = inner._numbers[numbers]
            inner = inner.inner
        self._numbers = compact(numbers)
        super().__init__(inner, self._numbers)
        self.count, self.spans = len(numbers), spans_of(inner.spans, self._numbers)
        if mixed := inner.weights:
            self.weights = Shares(places_in(self._numbers, mixed.bounds).tolist(), mixed.shares)
            if self.count and not self.weights.fractions().any():
                raise UsageError("These records are all of sources that the mix gives no weight.")

    def table(self, columns: Sequence[str]) -> pa.Table:
        chosen = np.zeros(self.inner.count, bool)
        chosen[self._numbers] = True
        return self.inner.table(columns).filter(chosen)

    def read(self, windows: Iterable[Numbers], reading: Reading) -> Generator[Rows]:
        numbers = (self._numbers[window].astype(np.int64) for window in windows)
        density = reading.density * self.count / max(1, self.inner.count)
        return self.inner.read(numbers, replace(reading, density=density))

    def one(self, number: int) -> Rows:
        return self.inner.one(int(self._numbers[number]))

    def numbers_of(self, key: str) -> list[int]:
        places, found = _find(self._numbers, self.inner.numbers_of(key))
        return list(places[found].tolist())


def _find(rising: NDArray[Any], numbers: Any) -> tuple[Numbers, NDArray[np.bool_]]:
    """Return where each number is among `rising`, and whether it is there at all."""
    places = places_in(rising, numbers)
    found = places < len(rising)
    found[found] = rising[places[found]] == np.asarray(numbers)[found]
    return places, found


class _Edited(_View):
    """The same records, with other labels or meta."""

    def read(self, windows: Iterable[Numbers], reading: Reading) -> Generator[Rows]:
        asked, expected = fork(iter(windows), 2)
        with closing(self.inner.read(asked, reading)) as reads:
            yield from map(self._edit, reads, expected)

    def one(self, number: int) -> Rows:
        return self._edit(self.inner.one(number), np.array([number]))

    def _edit(self, rows: Rows, numbers: Numbers) -> Rows:
        raise NotImplementedError

    def _open_meta(self, rows: Rows, row: int) -> dict[str, Any]:
        """Return a row's meta as a dictionary that may be changed in place."""
        meta = b"" if row in rows.damage else rows.meta[row]
        if isinstance(meta, bytes):
            rows.meta[row] = meta = decode_meta(meta, self.inner.meta_types)
        return meta


class Relabelled(_Edited):
    """Labels numbered by another list of classes. Those whose class it lacks are dropped."""

    def __init__(self, inner: Contents, classes: Sequence[str], multi_label: bool) -> None:
        super().__init__(inner, list(classes), multi_label)
        self.classes, self.multi_label = list(classes), multi_label
        if multi_label:
            self.meta_types = {**inner.meta_types, LABEL_SETS: "list<int>"}
        position = {name: number for number, name in enumerate(classes)}
        # The last entry serves the label -1.
        self._new = np.array([*(position.get(name, -1) for name in inner.classes), -1], np.int32)

    def table(self, columns: Sequence[str]) -> pa.Table:
        sets = self.multi_label and SETS_COLUMN in columns
        needed = [
            "label",
            *(n for n in columns if n != "label" and not (sets and n == SETS_COLUMN)),
        ]
        table = self.inner.table(needed + [SETS_COLUMN] * (sets and self.inner.multi_label))
        found = dict(zip(table.column_names, table.columns, strict=True))
        labels = self._new[found["label"].to_numpy()]
        if sets and self.inner.multi_label:
            found[SETS_COLUMN] = self._new_sets(found[SETS_COLUMN].combine_chunks())
        elif sets:
            found[SETS_COLUMN] = _lists(labels >= 0, labels[labels >= 0], labels < 0)
        found["label"] = np.full_like(labels, -1) if self.multi_label else labels
        return pa.table([found[n] for n in columns], schema=schema_of(columns, self.meta_types))

    def _new_sets(self, sets: pa.Array) -> pa.Array:
        labels = self._new[sets.flatten().to_numpy()]
        owners = pc.list_parent_indices(sets).to_numpy()[labels >= 0]
        labels = labels[labels >= 0]
        sizes = np.bincount(owners, minlength=len(sets))
        return _lists(sizes, labels[np.lexsort((labels, owners))], sets.is_null())

    def _edit(self, rows: Rows, numbers: Numbers) -> Rows:
        if not self.multi_label:
            return replace(rows, labels=self._new[rows.labels].astype(np.int64))
        new = self._new.tolist()
        for row, label in enumerate(rows.labels.tolist()):
            meta = self._open_meta(rows, row)
            if (old := meta.get(LABEL_SETS) if label < 0 else [label]) is not None:
                meta[LABEL_SETS] = sorted(new[number] for number in old if new[number] >= 0)
        return replace(rows, labels=np.full_like(rows.labels, -1))


def _lists(sizes: NDArray[Any], values: NDArray[Any], missing: Any) -> pa.Array:
    offsets = np.append(0, sizes.cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values.astype(np.int64), mask=pa.array(missing))


class Updated(_Edited):
    """New values for some records. Row `n` of `values` is for record `numbers[n]`.

    Its columns are `label`, `group` and `meta/<name>`, and a null leaves the old value.
    """

    def __init__(
        self,
        inner: Contents,
        numbers: Numbers,
        values: pa.Table,
        classes: Sequence[str],
        meta_types: Mapping[str, str],
    ) -> None:
        self._numbers, self._values = compact(numbers), values.combine_chunks()
        # By value, since equal tables can lie in memory in many ways.
        starts = range(0, len(values), 1 << 16)
        digests = [digest_of(values.slice(start, 1 << 16).to_pydict()) for start in starts]
        super().__init__(inner, self._numbers, digests, list(classes), dict(meta_types))
        self.classes, self.meta_types = list(classes), dict(meta_types)

    def table(self, columns: Sequence[str]) -> pa.Table:
        table = filled_table(self.inner, columns, self.meta_types)
        for name in set(columns).intersection(self._values.column_names):
            given = np.flatnonzero(self._values[name].is_valid().to_numpy())
            rows = np.arange(self.count)
            rows[self._numbers[given]] = self.count + given
            both = pa.chunked_array(
                table[name].chunks + self._values[name].chunks, table[name].type
            )
            table = table.set_column(columns.index(name), name, both.take(rows))
        return table

    def _edit(self, rows: Rows, numbers: Numbers) -> Rows:
        places, found = _find(self._numbers, numbers)
        changed = np.flatnonzero(found).tolist()
        for column, values in self._values.take(places[found]).to_pydict().items():
            name = column.removeprefix(META_PREFIX)
            for row, value in zip(changed, values, strict=True):
                if value is None or column == "group":  # which only the table has
                    continue
                if column == "label":
                    rows.labels[row] = value
                else:
                    is_json = self.meta_types[name] == "json"
                    self._open_meta(rows, row)[name] = json.loads(value) if is_json else value
        return rows


def filled_table(contents: Contents, columns: Sequence[str], types: Mapping[str, str]) -> pa.Table:
    """Return the table of `contents`, with nulls for the meta columns of `types` that it lacks."""
    lacking = {META_PREFIX + name for name in types if name not in contents.meta_types}
    own = [name for name in columns if name not in lacking]
    table, schema = contents.table(own) if own else None, schema_of(columns, types)
    found = [table[f.name] if table is not None and f.name in own else None for f in schema]
    nulls = (pa.nulls(contents.count, field.type) for field in schema)
    return pa.table([n if c is None else c for c, n in zip(found, nulls, strict=True)], schema)


class Weighted:
    """The `Records` of a loader that was given `weights`."""

    def __init__(self, inner: Contents, weights: NDArray[np.float64], kinds: NDArray[Any]) -> None:
        self._inner, self.spans, self.multi_label = inner, inner.spans, inner.multi_label
        self.classes, self.meta_types = inner.classes, inner.meta_types
        self.weights = RecordWeights(weights, kinds)
        self.identity = _View(inner, weights, kinds).identity
        self._density = float(np.minimum(weights / weights.mean(), 1).mean())

    def read(self, windows: Iterable[Numbers], reading: Reading) -> Generator[Rows]:
        return self._inner.read(windows, replace(reading, density=self._density))
