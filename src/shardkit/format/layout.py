"""The names of a dataset's files, and the limits of the format."""

from __future__ import annotations

import re

FORMAT_VERSION = 2  # the newest. A dataset has the oldest that holds it: see `Manifest`

MANIFEST = "manifest.json"
SKIPPED = "skipped.jsonl"

MAX_SHARDS = 999_999  # per split
FIVE_DIGIT_SHARDS = 99_999  # the most that format 1 holds, and that TFDS finds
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


def keys_names(version: int, parts: int) -> list[str]:
    """Return the files of a commit's key table."""
    if parts == 1:
        return [keys_name(version)]
    return [f"keys/{version:05d}-{part:03d}.parquet" for part in range(parts)]
