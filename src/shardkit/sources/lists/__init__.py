"""Sources whose images are named by rows: list files, and the rows of a Beam pipeline."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardkit.sources.lists.formats import is_list_name

if TYPE_CHECKING:
    from shardkit.sources.lists.list_source import ListSource
    from shardkit.sources.lists.rows_source import RowsSource, rows_table

__all__ = ["ListSource", "RowsSource", "is_list_name", "rows_table"]

_LAZY = {"ListSource": "list_source", "RowsSource": "rows_source", "rows_table": "rows_source"}


def __getattr__(name: str) -> Any:
    # Every pack asks `is_list_name`, and most need none of the readers.
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
