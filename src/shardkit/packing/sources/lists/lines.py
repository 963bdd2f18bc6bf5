"""Reading a text list: a path a line, or `path label`, or `path label split`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.packing.columns import flags
from shardkit.packing.sources.base import check_count
from shardkit.packing.sources.lists import vocabulary as words
from shardkit.packing.sources.lists.cells import NO_TEXT, TEXT, Column, matches, trimmed
from shardkit.packing.sources.lists.sheet import Sheet

_BATCH_CHARACTERS = 4 << 20

# Paths and labels may both hold spaces, so it is the extension that ends the path.
_AFTER_EXTENSION = rf'^"?(?P<path>.*?{words.EXTENSION})"?\s+(?P<label>.+)$'
_AFTER_ID = r"^(?P<path>\S+)\s+(?P<label>.+)$"
_BEFORE_NUMBER = r"^(?P<path>.+?)\s+(?P<label>[0-9]+)$"
_BEFORE_SPLIT = rf"(?P<label>(?:.*\s)?)(?P<split>(?i:{'|'.join(sorted(words.SPLIT_WORDS))}))"


def read_lines(name: str, file: TextIO) -> Sheet:
    chunks, count = [], 0
    while batch := file.readlines(_BATCH_CHARACTERS):
        chunks.append(trimmed(pa.array(batch, TEXT)))
        check_count(count := count + len(batch))
    lines = pa.chunked_array(chunks, TEXT)
    lines = pc.if_else(pc.starts_with(lines, "# "), NO_TEXT, lines)
    sheet = Sheet.of_file(name, {"line": Column(lines, "text")}, np.arange(count) + 1)
    if len(sheet) and _is_header(sheet.columns["line"].values[0].as_py()):
        sheet = sheet.keep(np.arange(len(sheet)) > 0)
    paths, labels = _divide(sheet.columns["line"].values)
    columns = {"path": Column(paths, "text"), "label": Column(labels, "text")}
    return replace(Sheet.of_file(name, columns, sheet.numbers), lines=True)


def with_splits(sheets: Sequence[Sheet]) -> list[Sheet]:
    """Finish the text lists among these, taking off a last word that names splits on every line.

    The files decide together: `freight train` alone names no split, but beside `freight test` does.
    """
    labels = {n: sheet.columns["label"].values for n, sheet in enumerate(sheets) if sheet.lines}
    divided = {n: pair for n, values in labels.items() if (pair := _label_and_split(values))}
    named = {word for _, split in divided.values() for word in pc.unique(split).to_pylist()}
    several, finished = len(named - {None}) > 1, list(sheets)
    for n, values in labels.items():
        parts = divided[n] if n in divided and (several or _is_clear(*divided[n])) else (values,)
        columns = {"path": sheets[n].columns["path"]} | {
            role: Column(pc.replace_substring_regex(part, '^"(.*)"$', r"\1"), "text")
            for role, part in zip(("label", "split"), parts, strict=False)
            if part.null_count < len(part)
        }
        finished[n] = replace(sheets[n], columns=columns, lines=False)
    return finished


def _is_header(line: str) -> bool:
    first, *rest = line.split()
    return words.rank(first, words.PATH_NAMES) is not None and all(
        words.rank(word, (*words.LABEL_NAMES, words.SPLIT_NAMES)) is not None for word in rest
    )


def _label_and_split(labels: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray] | None:
    if not pc.all(matches(labels[:1000], _BEFORE_SPLIT)).as_py():
        return None
    parts = pc.extract_regex(labels, f"^{_BEFORE_SPLIT}$")
    label, split = (trimmed(pc.struct_field(parts, name)) for name in ("label", "split"))
    return (label, split) if split.null_count == labels.null_count else None


def _is_clear(label: pa.ChunkedArray, split: pa.ChunkedArray) -> bool:
    clear = pc.or_(matches(label, r"-?[0-9]+"), matches(split, "(?i:val|valid|validation)"))
    return bool(pc.all(clear).as_py())


def _divide(lines: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    bare = matches(lines, rf'.*{words.EXTENSION}"?')
    lines = pc.if_else(bare, pc.utf8_trim(lines, '"'), lines)
    rest = pc.if_else(bare, NO_TEXT, lines)
    if rest.null_count < len(rest) and (pattern := _pattern(rest.drop_null()[:1000])):
        parts = pc.extract_regex(rest, pattern)
        return pc.coalesce(pc.struct_field(parts, "path"), lines), pc.struct_field(parts, "label")
    return lines, pa.chunked_array([pa.nulls(len(lines), TEXT)])


def _pattern(sample: pa.ChunkedArray) -> str | None:
    """Choose one way to divide the whole file, so that a space in one id makes no label."""
    for pattern, share in ((_AFTER_EXTENSION, 0), (_BEFORE_NUMBER, 0.9), (_AFTER_ID, 0.5)):
        if flags(pc.match_substring_regex(sample, pattern)).mean() > share:
            return pattern
    return None
