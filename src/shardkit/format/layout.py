"""The names of a dataset's files, and the limits of the format."""

from __future__ import annotations

import re

FORMAT_VERSION = 1

MANIFEST = "manifest.json"
SKIPPED = "skipped.jsonl"

MAX_SHARDS = 99_999  # per split: five digits, which TFDS's file pattern counts on
MAX_RECORD_BYTES = 2_000_000_000  # protocol buffers end at 2 GiB

_SPLIT_NAME = re.compile(r"[a-z][a-z0-9_]{0,99}")


def is_split_name(name: str) -> bool:
    return name != "all" and _SPLIT_NAME.fullmatch(name) is not None


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:05d}.tfrecord"


def index_name(split: str, number: int) -> str:
    return f"index/{split}-{number:05d}.parquet"


def idx_name(split: str, number: int) -> str:
    return f"index/{split}-{number:05d}.idx"


def shard_files(split: str, number: int) -> tuple[str, str, str]:
    """Return the names of a shard, its Parquet index and its text index."""
    return shard_name(split, number), index_name(split, number), idx_name(split, number)


def keys_name(version: int) -> str:
    return f"keys/{version:05d}.parquet"
