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
    from shardkit.dataset.splits import Dataset, Split, mix, open_dataset
    from shardkit.loading.batch import Batch
    from shardkit.loading.loader import Loader
    from shardkit.reading.record import Record
    from shardkit.stages.summary import Summary
    from shardkit.upkeep.audit import audit
    from shardkit.upkeep.repair.run import repair
    from shardkit.upkeep.report import report
    from shardkit.upkeep.unpack import unpack
    from shardkit.upkeep.verify import verify

__version__ = "1.1.0"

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
    "mix",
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
    "Summary": "stages.summary",
    "benchmark": "bench.run",
    "info": "api",
    "mix": "dataset.splits",
    "open_dataset": "dataset.splits",
    "pack": "api",
    "verify": "upkeep.verify",
    "repair": "upkeep.repair.run",
    "audit": "upkeep.audit",
    "unpack": "upkeep.unpack",
    "report": "upkeep.report",
}


def __getattr__(name: str) -> Any:
    if name == "beam":
        return importlib.import_module("shardkit.beam")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardkit.{_HOMES[name]}"), name)
