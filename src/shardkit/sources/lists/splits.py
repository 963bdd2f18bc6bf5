"""Split names from a column, or from the folders of a Hugging Face dataset."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.options import split_name
from shardkit.sources.columns import codes, named
from shardkit.sources.folders import TRAINING, USUAL_SPLITS
from shardkit.sources.lists.cells import NO_TEXT, TEXT, matches
from shardkit.sources.lists.header import SAMPLE_ROWS
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.lists.vocabulary import GAP, SPLIT_WORDS, UNASSIGNED
from shardkit.text import counted, some

_MAX_SPLITS = 1000
_FEW_SPLITS = 10
_SPLIT_FOLDER = rf"^(?P<split>(?i:{'|'.join(sorted(SPLIT_WORDS))}))/"


def read_splits(sheet: Sheet, values: Any, warnings: list[str]) -> pa.DictionaryArray | None:
    """Return each row's split, or None if no row has one. Rows without one train."""
    lowered = pc.utf8_lower(values)
    blank = matches(lowered, f"(?i:{GAP})|{UNASSIGNED}|na|null")
    lowered = pc.if_else(blank, NO_TEXT, lowered)
    way_on = "Choose another column with --split-column, or give --split-column none."
    if (count := pc.count_distinct(lowered).as_py()) > _MAX_SPLITS:
        raise UsageError(
            f"{sheet.title} names {count:,} splits, and the most is {_MAX_SPLITS:,}. {way_on}"
        )
    numbers, names = codes(lowered)
    for number, name in enumerate(names):
        try:
            split_name(name, "The split column")
        except UsageError as error:
            place = sheet.place((numbers == number).argmax())
            raise UsageError(f"{error} It is in {place}. {way_on}") from None
    if not names:
        return None
    if (unassigned := numbers < 0).any():
        home = "training" if "training" in names and "train" not in names else "train"
        names = names if home in names else [*names, home]
        numbers[unassigned] = names.index(home)
        warnings.append(
            f"{counted(int(unassigned.sum()), 'row')} without a split went to {home}, "
            f"starting with {sheet.place(unassigned.argmax())}."
        )
    if pair := _lookalikes(names):
        place = sheet.place((numbers == names.index(pair[1])).argmax())
        warnings.append(f"{pair[0]} and {pair[1]} (in {place}) look alike, but are two splits.")
    return named(numbers, names)


def _lookalikes(names: list[str]) -> tuple[str, str] | None:
    """Return `train` with `training` or `trian`, but not with `train_extra`."""
    for usual in sorted(SPLIT_WORDS.intersection(names)):
        others = [n for n in names if n != usual and n[0] == usual[0]]
        others = [name for name in others if name in SPLIT_WORDS or usual not in name]
        same = [name for name in others if name in SPLIT_WORDS and name.startswith(usual)]
        if close := same or get_close_matches(usual, others, cutoff=0.75):
            return usual, close[0]
    return None


def folder_splits(sheet: Sheet, keys: Any, list_folders: Sequence[str]) -> Any:
    """Return the split folder that holds each row's list, or else that its key starts with."""
    homes = [folder.rpartition("/")[2].lower() for folder in list_folders]
    by_list = pa.array([home if home in SPLIT_WORDS else None for home in homes], TEXT)
    return pc.coalesce(pa.chunked_array([by_list.take(sheet.origins)]), _first_folders(keys))


def unused_splits(sheet: Sheet, keys: Any) -> list[str]:
    """Warn where the names of lists or folders suggest splits that no column gives."""
    folders = pc.unique(_first_folders(keys)).drop_null().to_pylist()
    stems = (re.split(r"[^a-z]+", name.rpartition("/")[2].lower()) for name in sheet.files)
    hinted = {name.lower() for name in folders}.union(*stems) & SPLIT_WORDS
    if not hinted.difference(TRAINING):
        return []
    return [
        f"Every image goes to train, though file or folder names say {some(sorted(hinted))}. "
        "Add a split column, or pack each list with its own --split-name and --append."
    ]


def unused_split_columns(sheet: Sheet, columns: Sequence[str]) -> list[str]:
    """Warn of a column that holds split names, but was not sure enough to be taken for them."""
    for name in columns:
        if USUAL_SPLITS.isdisjoint(pc.utf8_lower(sheet.text(name, SAMPLE_ROWS)).to_pylist()):
            continue
        values = pc.unique(pc.utf8_lower(sheet.text(name))).drop_null()
        if len(values) <= _FEW_SPLITS and len(USUAL_SPLITS.intersection(values.to_pylist())) > 1:
            return [
                f"Every image goes to train, though column {name!r} says "
                f"{some(sorted(values.to_pylist()))}. To follow it, name it with --split-column."
            ]
    return []


def _first_folders(keys: Any) -> Any:
    return pc.struct_field(pc.extract_regex(keys, _SPLIT_FOLDER), "split")


def labelled_rows(labels: Any, splits: Any | None) -> Any:
    """Return which rows belong to a split in which any row has a label."""
    has_label = codes(labels)[0] >= 0
    numbers = np.zeros(len(labels), np.int32) if splits is None else codes(splits)[0]
    return np.isin(numbers, np.unique(numbers[has_label]))
