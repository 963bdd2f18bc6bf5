"""The format of a list file, by its name."""

from __future__ import annotations

_FORMATS = {
    "csv": "csv",
    "tsv": "tsv",
    "txt": "text",
    "json": "json",  # BigQuery's name for JSON Lines
    "jsonl": "json",
    "ndjson": "json",
    "parquet": "parquet",
}


def format_of(name: str) -> str | None:
    _, dot, extension = name.lower().removesuffix(".gz").rpartition(".")
    return _FORMATS.get(extension) if dot else None


def is_list_name(name: str) -> bool:
    """Tell whether a file of this name is a list: by extension, in any case, gzipped or not."""
    return format_of(name) is not None
