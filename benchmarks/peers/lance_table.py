"""Lance: one table with the images in a binary column, written and read with its defaults."""

from __future__ import annotations

from collections.abc import Iterator

import lance
import pyarrow as pa

from benchmarks.peers import common

_SCHEMA = pa.schema({"key": pa.string(), "image": pa.binary(), "label": pa.int64()})
_ROWS_A_BATCH = 512


def pack(source: str, dest: str, shards: int) -> None:
    """One process reads the files, and Lance's own threads encode and write them."""

    def batches() -> Iterator[pa.RecordBatch]:
        items = common.shuffled_items(source)
        for first in range(0, len(items), _ROWS_A_BATCH):
            some = items[first : first + _ROWS_A_BATCH]
            rows = [(item.key, item.read(), item.label) for item in some]
            yield pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA)

    lance.write_dataset(batches(), dest, schema=_SCHEMA)


def count(dest: str) -> dict[str, int]:
    return {"records": lance.dataset(dest).count_rows()}


def iterate(dest: str) -> dict[str, float]:
    """Only the image column is read, which spares Lance the keys and labels that others make."""
    batches = lance.dataset(dest).to_batches(columns=["image"])
    return common.timed(image for batch in batches for image in batch["image"].to_pylist())


def pick(dest: str) -> dict[str, float]:
    table = lance.dataset(dest)
    positions = common.random_positions(table.count_rows())
    return common.timed(table.take([at], columns=["image"])["image"][0].as_py() for at in positions)
