"""Inventory reports, and other rows whose sizes take the place of a listing."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import Column, as_text, joined, matches
from shardkit.sources.lists.repeats import first_mentions
from shardkit.sources.lists.roles import lookup
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.lists.vocabulary import squeezed
from shardkit.storage import listing

URL = "name"
_FIELDS = {
    "project", "bucket", "name", "location", "size", "timecreated", "timedeleted", "updated",
    "storageclass", "etag", "retentionexpirationtime", "crc32c", "md5hash", "generation",
    "metageneration", "contenttype", "contentencoding", "timestorageclassupdated",
}  # fmt: skip


def is_report(sheet: Sheet) -> bool:
    return all(lookup(sheet, name) for name in ("bucket", "name", "size"))


def own_columns(sheet: Sheet) -> set[str]:
    """Return the columns that Cloud Storage writes, as against those joined to them later."""
    return {name for name in sheet.columns if squeezed(name) in _FIELDS}


def with_urls(sheet: Sheet) -> Sheet:
    """Return the live objects of a report, with whole URLs in the column `URL`."""
    if deleted := lookup(sheet, "timeDeleted"):
        sheet = sheet.keep(flags(sheet.text(deleted).is_null()))
    bucket, name = str(lookup(sheet, "bucket")), str(lookup(sheet, "name"))
    urls = joined("gs://", sheet.text(bucket), "/", as_text(sheet.columns[name], name))
    others = {title: column for title, column in sheet.columns.items() if title != name}
    return replace(sheet, columns={URL: Column(urls, "text"), **others})


def objects_under(sheet: Sheet, root: str) -> tuple[pa.Table, int]:
    """Return a report's listing of `root`, and the number of its objects that lie elsewhere."""
    inside = flags(pc.starts_with(sheet.columns[URL].values, root + "/"))
    if not inside.any():
        raise UsageError(
            f"No object in {sheet.title} is under {root}. Give --image-root a gs:// prefix in the "
            "bucket that the report describes."
        )
    sheet = sheet.keep(inside)
    sheet = sheet.keep(~flags(pc.ends_with(sheet.columns[URL].values, "/")))  # folder placeholders
    names = pc.utf8_slice_codeunits(sheet.columns[URL].values, len(root) + 1)
    return stated_listing(sheet, names), int((~inside).sum())


def stated_listing(sheet: Sheet, names: Any) -> pa.Table:
    """Return the listing that the `size` and `generation` columns give for these names."""
    sizes = _whole_numbers(sheet, str(lookup(sheet, "size")), required=True)
    generation = lookup(sheet, "generation")
    versions = _whole_numbers(sheet, generation) if generation else pa.repeat(0, len(sheet))
    # As `escape_name` does: only a backslash that would read as an escape changes.
    if pc.any(pc.match_substring(names, "\\x")).as_py():
        names = pc.replace_substring_regex(names, r"\\(x(?:5c|[89a-f][0-9a-f]))", r"\\x5c\1")
    table = pa.table({"name": names, "size": sizes, "generation": versions})
    table = table.filter(first_mentions(sheet, table, "name"))
    return pa.table([*table.columns, pa.nulls(len(table), pa.string())], schema=listing.SCHEMA)


def _whole_numbers(sheet: Sheet, name: str, *, required: bool = False) -> Any:
    values = sheet.text(name) if required else sheet.text(name).fill_null("0")
    good = flags(matches(values, "[0-9]{1,18}|[1-8][0-9]{18}"))
    if not good.all():
        row = int(good.argmin())
        raise ShardkitError(
            f"The {name} in {sheet.place(row)} is {values[row].as_py()!r}, not a whole number. "
            "It must be the file's own, as its listing gives it."
        )
    return values.cast(pa.int64())
