"""Pack millions of images into balanced, indexed TFRecord shards, and read them fast."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardkit.errors import DamagedDataset, ShardkitError, StorageError, TooManySkipped, UsageError

if TYPE_CHECKING:
    from shardkit import beam as beam
    from shardkit.api import info, pack
    from shardkit.bench.results import Benchmark
    from shardkit.bench.run import benchmark
    from shardkit.commit.summary import Summary
    from shardkit.dataset.splits import Dataset, Split, open_dataset
    from shardkit.loading.batch import Batch
    from shardkit.loading.loader import Loader
    from shardkit.reading.record import Record
    from shardkit.upkeep.auditing import audit
    from shardkit.upkeep.dataset_report import report
    from shardkit.upkeep.repairing import repair
    from shardkit.upkeep.unpacking import unpack
    from shardkit.upkeep.verification import verify

__version__ = "1.0.0"

__all__ = [
    "Batch",
    "Benchmark",
    "DamagedDataset",
    "Dataset",
    "Loader",
    "Record",
    "ShardkitError",
    "Split",
    "StorageError",
    "Summary",
    "TooManySkipped",
    "UsageError",
    "audit",
    "benchmark",
    "info",
    "open_dataset",
    "pack",
    "repair",
    "report",
    "unpack",
    "verify",
]

# Loaded on first use, so that `import shardkit` costs nothing.
_HOMES = {
    "Batch": "loading.batch",
    "Benchmark": "bench.results",
    "Dataset": "dataset.splits",
    "Loader": "loading.loader",
    "Record": "reading.record",
    "Split": "dataset.splits",
    "Summary": "commit.summary",
    "benchmark": "bench.run",
    "info": "api",
    "open_dataset": "dataset.splits",
    "pack": "api",
    "verify": "upkeep.verification",
    "repair": "upkeep.repairing",
    "audit": "upkeep.auditing",
    "unpack": "upkeep.unpacking",
    "report": "upkeep.dataset_report",
}


def __getattr__(name: str) -> Any:
    if name == "beam":
        return importlib.import_module("shardkit.beam")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardkit.{_HOMES[name]}"), name)
