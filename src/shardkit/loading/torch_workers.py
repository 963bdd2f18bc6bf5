"""The part of `Split.dataloader` that may run in a worker: from an encoded batch to tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardkit.loading.batch import Batch, Encoded
from shardkit.loading.decoding import Decoder, Effort
from shardkit.loading.options import DataLoaderOptions
from shardkit.loading.records import Records
from shardkit.loading.torch_batches import tensor_fields, torch
from shardkit.loading.transforms import each_column


class Parcel:
    """An encoded batch on its way to `Maker`, perhaps in another process.

    It is emptied when it is opened or sent, since Lightning's `predict` keeps every one.
    """

    def __init__(
        self, encoded: Encoded, joined: Any = None, keep_padding: bool | None = None
    ) -> None:
        self._contents = [(encoded, joined)]
        self.keep_padding = keep_padding  # None if another library's DataLoader asks

    def shared(self, keep_padding: bool) -> Parcel:
        """Move the images to shared memory. Pickling them would hold the trainer's GIL."""
        encoded, _ = self._contents.pop()
        images = encoded.rows.images
        data = torch.frombuffer(
            bytearray().join([*images, b"\0"]), dtype=torch.uint8
        )  # never empty
        joined = data.share_memory_(), [0, *accumulate(map(len, images))]
        return Parcel(encoded._replace(rows=replace(encoded.rows, images=[])), joined, keep_padding)

    def open(self) -> Encoded:
        encoded, joined = self._contents.pop()
        if joined:
            data = joined[0].numpy()
            encoded.rows.images = [data[start:end].tobytes() for start, end in pairwise(joined[1])]
        return encoded

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (*self._contents.pop(), self.keep_padding)


class Ready(NamedTuple):
    """A batch that threads have decoded."""

    batch: Batch
    effort: Effort
    keep_padding: bool


class Maker:
    """The DataLoader's dataset. It holds nothing of the storage, so workers start quickly."""

    def __init__(self, decoder: Decoder, records: Records, options: DataLoaderOptions) -> None:
        self.decoder = decoder
        self.classes = list(records.classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self._evaluates = options.pad
        self._count = sum(span.records for span in records.spans)
        self._as_dict, self._collate = options.as_dict, options.collate_fn

    def __len__(self) -> int:
        return self._count

    def __getitems__(self, item: Parcel | Ready) -> Any:
        if isinstance(item, Ready):
            batch, effort = item.batch, item.effort
        else:
            info = torch.utils.data.get_worker_info()
            ((batch, effort),) = self.decoder.batches(
                [item.open()], info.num_workers if info else 0
            )
        formed = self._formed(batch, self._evaluates and not item.keep_padding)
        if item.keep_padding is not None:
            return formed, effort
        effort.log_damage()
        return formed

    def _formed(self, batch: Batch, only_valid: bool) -> Any:
        columns = {name: c for name, c in tensor_fields(batch).items() if c is not None}
        if not self._as_dict:
            pair = columns["images"], columns.get("multi_hot", columns["labels"])
            if not only_valid or batch.valid.all():
                return self._collated(*pair)
            # A pair cannot mark the rows that must not count, so it leaves them out.
            if rows := batch.valid.nonzero()[0].tolist():
                return self._collated(*each_column(partial(_take, rows), pair))
            if self._collate is None:
                return each_column(partial(_take, []), pair)
            # A collate_fn expects samples, so its result is emptied instead.
            emptied = torch.utils._pytree.tree_map_only
            return emptied(torch.Tensor, partial(_take, []), self._collated(*pair))
        if self._collate is None:
            return columns
        samples = zip(*columns.values(), strict=True)
        return self._collate([dict(zip(columns, row, strict=True)) for row in samples])

    def _collated(self, images: Any, labels: Any) -> Any:
        if self._collate is None:
            return images, labels
        labels = labels.tolist() if labels.ndim == 1 else labels
        return self._collate(list(zip(images, labels, strict=True)))


def _take(rows: list[int], column: Any) -> Any:
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]
