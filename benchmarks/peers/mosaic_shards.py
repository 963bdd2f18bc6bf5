"""Mosaic Streaming: an MDSWriter in each process to pack, and StreamingDataset to read.

It gets local folders only, so it starts no cloud client. By default it hashes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from streaming import MDSWriter, StreamingDataset
from streaming.base.util import merge_index

from benchmarks.peers import common

_COLUMNS = {"image": "bytes", "key": "str", "label": "int"}


def pack(source: str, dest: str, shards: int) -> None:
    common.write_shares(_write, source, dest, common.PROCESSES)
    merge_index([f"{share}/index.json" for share in common.shards(dest)], dest)


def _write(path: str, items: Sequence[common.Item]) -> None:
    with MDSWriter(out=path, columns=_COLUMNS, size_limit=common.SHARD_BYTES) as writer:
        for item in items:
            writer.write({"image": item.read(), "key": item.key, "label": item.label})


def iterate(dest: str) -> dict[str, float]:
    samples = StreamingDataset(local=dest, batch_size=256)
    return common.timed(sample["image"] for sample in samples)


def pick(dest: str) -> dict[str, float]:
    samples = StreamingDataset(local=dest, batch_size=256)
    return common.timed(samples[at]["image"] for at in common.random_positions(len(samples)))
