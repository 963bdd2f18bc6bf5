"""Sources whose images are named by rows: list files, tables and the rows of a Beam pipeline.

`source` takes each of them through the same three steps:

1. Read it into a `sheet.Sheet` (`files`, with `delimited` and `lines` for text).
2. Give the columns their roles (`roles`).
3. Find each row's file (`paths`), check its label and split (`labels`, `splits`), and put one row
   for each image together (`assembly`).

This module imports none of them: every pack asks `is_list_name`, and most need no reader.
"""

_FORMATS = {
    "csv": "csv", "tsv": "tsv", "txt": "text", "lst": "text",
    "json": "json", "jsonl": "json", "ndjson": "json", "manifest": "json", "parquet": "parquet",
}  # fmt: skip


def format_of(name: str) -> str | None:
    """Return a list's format by its extension, in any case, gzipped or not."""
    _, dot, extension = name.lower().removesuffix(".gz").rpartition(".")
    return _FORMATS.get(extension) if dot else None


def is_list_name(name: str) -> bool:
    return format_of(name) is not None
