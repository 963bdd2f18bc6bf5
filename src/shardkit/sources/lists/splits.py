"""Step 3 for splits: their names from a column, and the signs of splits that nothing reads."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.format.layout import is_split_name
from shardkit.options import PackOptions
from shardkit.sources.base import SPLIT_FOLDERS, TRAINING, USUAL_SPLITS
from shardkit.sources.columns import codes, named
from shardkit.sources.folder_layout import mapped_folder, split_in
from shardkit.sources.lists.cells import GAP, TEXT, all_match, distinct, matches, whole
from shardkit.sources.lists.paths import parents
from shardkit.sources.lists.roles import NO, UNASSIGNED, YES, Roles, squeezed
from shardkit.sources.lists.sheet import Sheet
from shardkit.text import counted, some

_MAX_SPLITS = 1000
_FEW_SPLITS = 10
_BLANK = re.compile(f"{GAP}|{UNASSIGNED}|na|null", re.IGNORECASE)
_YES_OR_NO = re.compile(
    r"(?:is|in|for)?(train|val|test|holdout|heldout)(?:ing|id|idation)?(?:image|img|set)?"
)
_YES, _NO = f"{YES}|[ytx]", f"{NO}|[nf]"
_ALL_SPLITS = re.compile(r"(?i)(?:partitions?|splits|test_split)\.[\w.]+$")  # of a list
_NUMBERED = {"partition", "subset", "set", "evaluationstatus"}  # columns that may number splits


def read_splits(
    sheet: Sheet, values: Any, column: str, options: PackOptions, warnings: list[str]
) -> pa.DictionaryArray | None:
    """Return each row's split, or None if no row has one. Rows without one train.

    The `values` are those of `column`, or names of splits if there is none.
    """
    way_on = "Choose another column with --split-column, or give --split-column none."
    numbers, spellings = codes(whole(pc.utf8_lower(values)))
    renamed = (options.split_map or _yes_or_no(column, spellings)) if column else {}
    if len(spellings) > _MAX_SPLITS and "*" not in renamed:
        raise UsageError(
            f"{sheet.title} names {len(spellings):,} splits; the most is {_MAX_SPLITS:,}. {way_on}"
        )
    names = [
        renamed.get(s, None if _BLANK.fullmatch(s) else renamed.get("*", s)) for s in spellings
    ]
    for number, name in enumerate(names):
        if name and not is_split_name(name):
            raise UsageError(
                f"The value {name!r} cannot name a split, in "
                f"{sheet.place((numbers == number).argmax())}. Say what each value stands for: "
                f"{_map_for(spellings)}. {way_on}"
            )
    if column and options.split_map and (unused := set(renamed) - {"*", *spellings}):
        problem = (
            f"--split-map names {some(sorted(unused))}, but {column!r} has {some(spellings, 9)}."
        )
        if not options.append:
            raise UsageError(f"{problem} Correct it.")
        warnings.append(problem)
    if not any(names):
        return None
    home = "training" if "training" in names and "train" not in names else "train"
    if (
        unassigned := (numbers < 0) | pa.array([*names, None]).is_null().to_numpy(False)[numbers]
    ).any():
        warnings.append(
            f"{counted(int(unassigned.sum()), 'row')} without a split went to {home}, "
            f"starting with {sheet.place(unassigned.argmax())}."
        )
    merged, final = codes(pa.array([name or home for name in (*names, None)]))
    numbers, final = codes(named(merged[numbers], final))
    for usual in sorted(SPLIT_FOLDERS.intersection(final)):
        # `train` beside `training` or `trian`, but not beside `train_extra`.
        others = [n for n in final if n != usual and n[0] == usual[0]]
        same = [name for name in others if name in SPLIT_FOLDERS and name.startswith(usual)]
        if close := same or get_close_matches(
            usual, [n for n in others if usual not in n], 1, 0.75
        ):
            place = sheet.place((numbers == final.index(close[0])).argmax())
            warnings.append(
                f"{usual} and {close[0]} (in {place}) look alike, but are two splits. "
                f"--split-map {close[0]}={usual} joins them."
            )
            break
    return named(numbers, final)


def _yes_or_no(column: str, values: Iterable[str]) -> Mapping[str, str]:
    """Return the splits that the values of a column such as `is_valid` stand for."""
    asked, values = _YES_OR_NO.fullmatch(squeezed(column)), list(values)
    if not asked or not values or not all_match(values, f"{_YES}|{_NO}"):
        return {}
    yes, no = asked[1], "test" if asked[1] == "train" else "train"
    return {value: yes if re.fullmatch(_YES, value) else no for value in values}


def _map_for(values: Sequence[str]) -> str:
    """Spell the flag for these values, with a question mark where only the user knows the split."""
    pairs = ",".join(f"{value}={split_in(value) or '?'}" for value in values[:_FEW_SPLITS])
    return f"--split-map {shlex.quote(pairs)}" + " with a split for each ?" * ("=?" in pairs)


def by_place(sheet: Sheet, keys: Any, options: PackOptions) -> Any:
    """Return what --split-map says of each row's list, or else of a folder in its key."""
    assert options.split_map
    renamed, (where, folders) = options.split_map, codes(parents(keys))
    by_list = [renamed.get(file.lower()) for file in sheet.files]
    found = [mapped_folder(folder.split("/"), renamed) for folder in folders]
    splits = pa.array([hit and hit[1] for hit in found], TEXT).take(where)
    if by_list:
        splits = pc.coalesce(pa.array(by_list, TEXT).take(pa.array(sheet.rows["file"])), splits)
    if splits.null_count == len(splits) or (splits.null_count and "*" not in renamed):
        row = pc.index(splits.is_null(), True).as_py()
        raise UsageError(
            f"--split-map names neither the list nor a folder of {keys[row].as_py()}, in "
            f"{sheet.place(row)}. Add one of them, or give the --split-column that it is for."
        )
    return splits.fill_null(renamed.get("*", ""))


def by_split_folder(sheet: Sheet, keys: Any, homes: Sequence[str]) -> Any:
    """Return the split folder that holds each row's list, or else that its key starts with."""
    by_list = pa.array([home if home.lower() in SPLIT_FOLDERS else None for home in homes], TEXT)
    top = pc.extract_regex(keys, rf"^(?P<split>(?i:{'|'.join(sorted(SPLIT_FOLDERS))}))/")
    return pc.coalesce(pc.struct_field(top, "split"), by_list.take(pa.array(sheet.rows["file"])))


def unread_splits(
    sheet: Sheet, roles: Roles, keys: Any, homes: Sequence[str], options: PackOptions
) -> list[str]:
    """Warn if a column, a list's name or a folder holds images out, and they train all the same."""
    start = "--split divides every image" if options.split else "Every image goes to train"
    instead = " in place of --split" * bool(options.split)
    others = {roles.path, roles.label, *(".".join(way[:-1]) for way in sheet.fields.values())}
    for name in () if options.split_column else (*sheet.columns, *sheet.fields):
        if name not in others and (values := _split_like(sheet, name)):
            way = f"--split-column {shlex.quote(name)}"
            named_so = all(map(is_split_name, values)) and any(map(split_in, values))
            if not (named_so or _yes_or_no(name, values)):
                way += f" and {_map_for(values)}"
            says = f"column {name!r} says {some(values)}"
            return [f"{start}, though {says}. To follow it, give {way}{instead}."]

    if values := _numbered_splits(sheet, roles, options):
        way = f"--split-column {[*sheet.columns].index(str(roles.label)) + 1}"
        return [
            f"{start}, and {some(values)} are classes. If they are splits, as the name "
            f"{sheet.title} suggests, give {way} and {_map_for(values)}{instead}."
        ]

    root = (options.image_root or "").rpartition("/")[2]
    lists = zip(
        sheet.files, [root] * len(sheet.files) if _is_only_a_split(root) else homes, strict=False
    )
    by_list = {file: split_in(file.rpartition("/")[2]) or split_in(home) for file, home in lists}
    steps = {step for folder in distinct(parents(keys)) for step in folder.split("/")}
    by_folder = {step: split_in(step) for step in sorted(steps) if _is_only_a_split(step)}
    for places in (by_list, by_folder):
        if held_out := [place for place, split in places.items() if split not in (None, "train")]:
            pairs = [f"{place}={split}" for place, split in places.items() if split]
            way = f"--split-map {shlex.quote(','.join([*pairs, '*=train']))}"
            if len(places) == 1 and places is by_list:
                way = f"--split-name {places[held_out[0]]}"
            says = f"the name or folder of {some(held_out)} says otherwise"
            return [f"{start}, though {says}. To keep those images out, give {way}{instead}."]

    sample = keys.take(np.arange(0, len(keys), len(keys) // 10_000 + 1))
    training, for_tests = (
        sample.filter(matches(sample, rf"(?i:(.*/)?({word})[_-]?[0-9][^/]*)"))
        for word in ("train(ing)?", "test(ing)?|val(id|idation)?")
    )
    if len(training) and len(for_tests):
        return [
            f"{start}, though names such as {for_tests[0].as_py()} say otherwise. To keep those "
            f"images out, add a column named split to the list{instead}."
        ]
    return []


def _numbered_splits(sheet: Sheet, roles: Roles, options: PackOptions) -> list[str]:
    """Return the labels 0, 1, 2 of a list such as `partition.txt`, if no header or flag says so."""
    if not roles.label or roles.label in sheet.header or options.label_column:
        return []
    if not all(map(_ALL_SPLITS.search, sheet.files)):
        return []
    values = distinct(sheet.text(roles.label))
    return sorted(values) if values in ({*"01"}, {*"012"}) else []


def _is_only_a_split(folder: str) -> bool:
    """Tell `val2017` and `test_images` from the class `test_tube`."""
    rest = re.sub(r"(?i)images?|imgs?|data|set|seg|bounding|box|[\W\d_]", "", folder).lower()
    return rest in USUAL_SPLITS or rest in ("query", "gallery")


def _split_like(sheet: Sheet, name: str) -> list[str]:
    """Return the values of a column that seems to hold splits, and otherwise none."""
    if not 0 < len(set(sheet.sample(name))) <= _FEW_SPLITS:
        return []
    spellings = pc.unique(sheet.text(name)).drop_null()[: _FEW_SPLITS + 1].to_pylist()
    values, title = sorted({s.lower() for s in spellings}), name.rpartition(".")[2]
    if len(spellings) > _FEW_SPLITS:
        return []
    if answers := _yes_or_no(title, values):
        return values if set(answers.values()) - set(TRAINING) else []
    said = [split_in(spelling) for spelling in spellings]
    worded = set(said) - {None, "train"} and 2 * said.count(None) <= len(said)
    titled = squeezed(title) in _NUMBERED or split_in(title) or "split" in squeezed(title)
    coded = titled and len(values) > 1 and all_match(values, f"[0-9]|{_YES}|{_NO}")
    asks = _YES_OR_NO.fullmatch(squeezed(title)) and squeezed(title).startswith("is")
    return values if worded or coded or (asks and len(values) < 3) else []
