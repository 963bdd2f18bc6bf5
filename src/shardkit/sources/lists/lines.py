"""Reading a text list: a path a line, or `path label`, or `path label split`."""

from __future__ import annotations

from dataclasses import replace
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.sources.base import check_count
from shardkit.sources.columns import flags
from shardkit.sources.lists import vocabulary as words
from shardkit.sources.lists.cells import NO_TEXT, TEXT, Column, matches, trimmed
from shardkit.sources.lists.sheet import Sheet

_BATCH_CHARACTERS = 4 << 20

# Paths and labels may both hold spaces, so it is the extension that ends the path.
_AFTER_EXTENSION = rf'^"?(?P<path>.*?{words.EXTENSION})"?{words.SPACE}+(?P<label>.+)$'
_AFTER_ID = rf"^(?P<path>\S+?){words.SPACE}+(?P<label>.+)$"
_BEFORE_NUMBER = rf"^(?P<path>.+?){words.SPACE}+(?P<label>[0-9]+)$"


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


def _is_header(line: str) -> bool:
    first, *rest = line.split()
    return words.rank(first, words.PATH_NAMES) is not None and all(
        words.rank(word, (*words.LABEL_NAMES, words.SPLIT_NAMES)) is not None for word in rest
    )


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
