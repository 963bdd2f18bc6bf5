"""Rows that bring their images as bytes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from shardkit.errors import UsageError
from shardkit.options import PackOptions
from shardkit.sources.containers.spool import Spool


def size_of(row: Any) -> int:
    return 0


def listing_of(rows: Iterable[Any], options: PackOptions, spool: Spool | None) -> pa.Table:
    raise UsageError("Give image_root: the folder or gs:// prefix that holds the images.")
