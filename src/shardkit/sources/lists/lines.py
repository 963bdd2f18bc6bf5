"""Step 1 for text that is no table: lines of `path`, `path label` or `path label split`.

Both the path and the label may hold spaces, so it is the image's extension that ends the path.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources.base import SPLIT_FOLDERS
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import NO_TEXT, Column, distinct, matches, trimmed
from shardkit.sources.lists.delimited import is_note, line_header, table_of
from shardkit.sources.lists.roles import EXTENSION, role_of
from shardkit.sources.lists.sheet import LINES, Sheet

_SPACE = r"[\s\xa0]"  # Arrow's \s lacks the no-break space


def read_lines(name: str, lines: Iterable[str], options: PackOptions) -> Sheet:
    """Return the columns `path` and `label`. The label may still end in a split."""
    values = trimmed(table_of([line] for line in lines)[0])
    values = pc.if_else(pc.starts_with(values, "# "), NO_TEXT, values)
    sheet = Sheet.of(name, {"line": Column(values, "text")}, np.arange(len(values)) + 1)
    start = [line.split() for line in sheet.sample("line")]
    skipped = int(bool(start) and is_note(" ".join(start[0]), start))
    top = start[skipped] if start[skipped:] else []
    header = {} if re.search(r"[0-9.]", "".join(top)) else line_header(top)
    # Under --columns, `image cat` is a row. `image label split` can only be a header.
    skipped += "split" in header if options.columns else bool(header)
    header = {str(role_of(name)): name for name in options.columns or ()} or header
    sheet = sheet.keep(np.arange(len(sheet)) >= skipped)

    values = sheet.columns["line"].values
    bare = matches(values, rf'.*{EXTENSION}"?')
    path = pc.if_else(bare, pc.utf8_trim(values, '"'), values)
    rest, label = pc.if_else(bare, NO_TEXT, values), pc.if_else(bare, NO_TEXT, NO_TEXT)
    sample, told = rest.drop_null()[:1000], len(options.columns or ())
    # One way divides the whole file, so that a space in one id makes no label.
    for pattern, share in (
        (rf'^"?(?P<path>.*?{EXTENSION})"?{_SPACE}+(?P<label>.+)$', 0),
        (rf"^(?P<path>.+?){_SPACE}+(?P<label>[0-9]+)$", 1 if told else 0.9),
        (rf"^(?P<path>\S+?){_SPACE}+(?P<label>.+)$", 0 if told else 0.5),
    ):
        if told != 1 and flags(matches(sample, pattern)).sum() > share * len(sample):
            parts = pc.extract_regex(rest, pattern)
            path = pc.coalesce(pc.struct_field(parts, "path"), path)
            label = pc.struct_field(parts, "label")
            break
    columns = {"path": Column(path, "text"), "label": Column(label, "text")}
    sheet = Sheet.of(name, columns, sheet.rows["number"])
    return replace(sheet, header=header or {"path": "path"}, separator=LINES)


def with_last_words(sheets: Sequence[Sheet], options: PackOptions) -> list[Sheet]:
    """Take the split off the end of the labels of those sheets that were read as lines.

    `freight train` alone names no split, but does beside `freight test` in another of the files.
    """
    rests = {n: s.columns["label"].values for n, s in enumerate(sheets) if s.separator == LINES}
    cuts = {n: cut for n in rests if (cut := _last_word(sheets[n], options))}
    together = all(n in cuts or not distinct(rest) for n, rest in rests.items()) and distinct(
        *rests.values()
    ).isdisjoint(distinct(*(cut["label"] for cut in cuts.values())))
    finished = list(sheets)
    for n, rest in rests.items():
        parts = {"label": rest}
        if n in cuts:
            peers = list(cuts.values()) if together else [cuts[n]]
            if "split" in sheets[n].header or _are_splits(sheets[n], cuts[n], peers):
                parts = cuts[n]
        columns = {"path": sheets[n].columns["path"]} | {
            role: Column(pc.replace_substring_regex(part, '^"(.*)"$', r"\1"), "text")
            for role, part in parts.items()
            if part.null_count < len(part)
        }
        finished[n] = replace(sheets[n], columns=columns)
    return finished


def _last_word(sheet: Sheet, options: PackOptions) -> dict[str, Any] | None:
    """Divide what follows the path, if its last word could be a split on every line."""
    named = "split" in sheet.header
    if options.columns and not named:
        return None
    words = r"\S+" if options.columns else f"(?i:{'|'.join(sorted(SPLIT_FOLDERS))})"
    pattern, rest = rf"(?P<label>(?:.*{_SPACE})?)(?P<split>{words})", sheet.columns["label"].values
    sample = flags(matches(rest[:1000].drop_null(), pattern))
    only_labels = "label" in sheet.header and all(len(s.split()) < 2 for s in sheet.sample("label"))
    if sample.sum() <= 0.75 * len(sample) and (only_labels or not named):
        return None
    parts = pc.extract_regex(rest, f"^{pattern}$")
    cut = {role: trimmed(pc.struct_field(parts, role)) for role in ("label", "split")}
    needed = cut["label" if options.columns and "label" in sheet.header else "split"]
    lacking = flags(rest.is_valid()) & flags(needed.is_null())
    if lacking.any() and (named or (len(distinct(needed)) > 1 and lacking.mean() < 0.25)):
        way = f" If any last word is a split, give --columns {','.join(sheet.header)}."
        raise ShardkitError(
            f"The lines should end in a split such as train, but {sheet.place(lacking)} does not. "
            f"Add it.{way * (named and not options.columns)} If the last words belong to the "
            "labels, give --columns path,label."
        )
    return None if lacking.any() else cut


def _are_splits(sheet: Sheet, cut: dict[str, Any], peers: list[dict[str, Any]]) -> bool:
    """A last word is a split if no label ends so (val), or if one label comes with two of them."""
    validation = matches(cut["split"], "(?i:val|valid|validation)")
    if pc.all(pc.or_(matches(cut["label"], "-?[0-9]+"), validation)).as_py():
        return True
    table = pa.concat_tables(map(pa.table, peers))
    words, labels = distinct(table["split"]), distinct(table["label"])
    if len(words) < 2:
        return False
    pairs = table.drop_null().group_by(["label", "split"], use_threads=False).aggregate([])
    if not labels or len(pairs) > len(labels) or any(w.lower().startswith("v") for w in words):
        return True
    raise UsageError(
        f"The lines of {sheet.title} end in words such as {sheet.sample('label')[0]!r}, and no "
        "label comes with two different last words. If they are splits, give --columns "
        "path,label,split. If they belong to the labels, give --columns path,label."
    )
