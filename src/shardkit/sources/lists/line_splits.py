"""Telling whether the last word of a text list's lines is a split, or the end of the label."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import Column, matches, trimmed
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.lists.vocabulary import SPACE, SPLIT_WORDS

_BEFORE_SPLIT = rf"(?P<label>(?:.*{SPACE})?)(?P<split>(?i:{'|'.join(sorted(SPLIT_WORDS))}))"
_MOST = 0.75


class _Divided(NamedTuple):
    label: pa.ChunkedArray
    split: pa.ChunkedArray


def with_splits(sheets: Sequence[Sheet]) -> list[Sheet]:
    """Give the text lists among these their final columns.

    `freight train` alone names no split, but does beside `freight test` in another of the files.
    """
    wholes = {n: sheet.columns["label"].values for n, sheet in enumerate(sheets) if sheet.lines}
    divided = {n: pair for n, whole in wholes.items() if (pair := _divide(sheets[n], whole))}
    together = (
        all(n in divided or whole.null_count == len(whole) for n, whole in wholes.items())
        and len(_distinct(*(pair.split for pair in divided.values()))) > 1
        and _distinct(*wholes.values()).isdisjoint(_distinct(*(p.label for p in divided.values())))
    )
    finished = list(sheets)
    for n, whole in wholes.items():
        parts = {"label": whole}
        if n in divided and (together or _is_clear(divided[n])):
            parts = divided[n]._asdict()
        columns = {"path": sheets[n].columns["path"]} | {
            role: Column(pc.replace_substring_regex(part, '^"(.*)"$', r"\1"), "text")
            for role, part in parts.items()
            if part.null_count < len(part)
        }
        finished[n] = replace(sheets[n], columns=columns, lines=False)
    return finished


def _divide(sheet: Sheet, whole: pa.ChunkedArray) -> _Divided | None:
    """Take off the last word, if it could be a split on every line that has a label."""
    sample = flags(matches(whole[:1000].drop_null(), _BEFORE_SPLIT))
    if sample.sum() <= _MOST * len(sample):
        return None
    parts = pc.extract_regex(whole, f"^{_BEFORE_SPLIT}$")
    label, split = (trimmed(pc.struct_field(parts, name)) for name in _Divided._fields)
    lacking = flags(whole.is_valid()) & flags(split.is_null())
    if not lacking.any():
        return _Divided(label, split)
    if len(_distinct(split)) > 1 and lacking.mean() < 1 - _MOST:
        raise ShardkitError(
            f"Most lines end in a split, but {sheet.place(lacking.argmax())} does not. Add it, or, "
            "if those words belong to the labels, save the list as a CSV with a header."
        )
    return None


def _is_clear(pair: _Divided) -> bool:
    if len(_distinct(pair.split)) > 1:
        return True
    validation = matches(pair.split, "(?i:val|valid|validation)")
    return bool(pc.all(pc.or_(matches(pair.label, r"-?[0-9]+"), validation)).as_py())


def _distinct(*columns: pa.ChunkedArray) -> set[str]:
    return {value for column in columns for value in pc.unique(column).drop_null().to_pylist()}
