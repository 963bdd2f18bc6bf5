"""Step 3 for splits: their names from a column, and the signs of splits that nothing reads."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.layout import is_split_name
from shardkit.options import PackOptions
from shardkit.sources.base import SPLIT_FOLDERS, USUAL_SPLITS
from shardkit.sources.columns import codes, named
from shardkit.sources.folder_layout import mapped_folder, split_in, unused_in_map
from shardkit.sources.lists.cells import GAP, NO, TEXT, YES, all_match, distinct, matches, whole
from shardkit.sources.lists.paths import parents
from shardkit.sources.lists.roles import UNASSIGNED, Roles, role_of, squeezed
from shardkit.sources.lists.sheet import Sheet
from shardkit.text import some

_MAX_SPLITS = 1000
_FEW_SPLITS = 10
_BLANK = re.compile(f"{GAP}|{UNASSIGNED}|na|null", re.IGNORECASE)
_YES_OR_NO = re.compile(
    r"(?:is|in|for)?(train|val|test|holdout|heldout)(?:ing|id|idation)?(?:image|img|set)?"
)
_YES, _NO = f"{YES}|[ytx]", f"{NO}|[nf]"
_SHORT_FOR = {"tr": "train", "trn": "train", "va": "val", "te": "test", "ts": "test", "tst": "test"}
_ALL_SPLITS = re.compile(r"(?i)(?:partitions?|splits|test_split)\.[\w.]+$")  # of a list
_SPLIT_TITLE = re.compile("partition|subset|set|usage|phase|evaluationstatus|.*split.*")


def read_splits(sheet: Sheet, values: Any, column: str | None, options: PackOptions) -> Any:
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
    names = [renamed.get(s, "" if _BLANK.fullmatch(s) else renamed.get("*", s)) for s in spellings]
    for number, name in enumerate(names):
        if name and not is_split_name(name):
            raise UsageError(
                f"The value {name!r} cannot name a split, in {sheet.place(numbers == number)}. "
                f"Say what each value stands for: {_map_for(spellings)}. {way_on}"
            )
    if unused := sorted(set(renamed) - {"*", *spellings}):
        problem = f"--split-map names {some(unused)}, but {column!r} has {some(spellings, 9)}."
        problem += " Correct it." * (not options.append)
        sheet.lacks([f"split {name}" for name in unused], problem, fatal=not options.append)
    if not any(names):
        return None
    names.append("")  # for the number -1
    home = "training" if "training" in names and "train" not in names else "train"
    sheet.warn_of((np.array(names) == "")[numbers], f"{{rows}} without a split went to {home}")
    merged, final = codes(pa.array([name or home for name in names]))
    numbers, final = codes(named(merged[numbers], final))
    for usual in sorted(SPLIT_FOLDERS.intersection(final)):
        # `train` beside `training` or `trian`, but not beside `train_extra`.
        longer = [name for name in SPLIT_FOLDERS.intersection(final) if usual in name != usual]
        others = [name for name in final if name[0] == usual[0] and usual not in name]
        if close := sorted(longer) or get_close_matches(usual, others, 1, 0.75):
            sheet.warn(
                f"{usual} and {close[0]} (in {sheet.place(numbers == final.index(close[0]))}) look "
                f"alike, but are two splits. --split-map {close[0]}={usual} joins them."
            )
            break
    return named(numbers, final)


def _yes_or_no(column: str, values: Collection[str]) -> Mapping[str, str]:
    """Return the splits that the values of a column such as `is_valid` stand for."""
    titles = column, column.rpartition(".")[2]  # R's `is.valid`, or the field of `info.is_valid`
    asked = next(filter(None, (_YES_OR_NO.fullmatch(squeezed(t)) for t in titles)), None)
    values = [value for value in values if not _BLANK.fullmatch(value)]
    if not asked or not values or not all_match(values, f"{_YES}|{_NO}"):
        return {}
    yes, no = asked[1], "test" if asked[1] == "train" else "train"
    return {value: yes if re.fullmatch(_YES, value) else no for value in values}


def _map_for(values: Sequence[str]) -> str:
    """Spell the flag for these values, with a question mark where only the user knows the split."""
    pairs = ",".join(f"{v}={split_in(v) or _SHORT_FOR.get(v, '?')}" for v in values[:_FEW_SPLITS])
    return f"--split-map {shlex.quote(pairs)}" + " with a split for each ?" * ("=?" in pairs)


def by_place(sheet: Sheet, keys: Any, renamed: Mapping[str, str]) -> Any:
    """Return what --split-map says of each row's list, or else of a folder in its key."""
    where, folders = codes(parents(keys))
    found = [mapped_folder(folder.split("/"), renamed) for folder in folders]
    splits = pa.array([hit and hit[1] for hit in found], TEXT).take(where)
    splits = pc.coalesce(sheet.by_file([renamed.get(f.lower()) for f in sheet.files]), splits)
    if splits.null_count == len(splits) or (splits.null_count and "*" not in renamed):
        row = pc.index(splits.is_null(), True).as_py()
        raise UsageError(
            f"--split-map names neither the list nor a folder of {keys[row].as_py()}, in "
            f"{sheet.place(row)}. Add one of them, or give the --split-column that it is for."
        )
    for name, warning in unused_in_map(renamed, sheet.files, folders).items():
        sheet.lacks([f"split {name}"], warning, fatal=False)
    return splits.fill_null(renamed.get("*", ""))


def by_split_folder(sheet: Sheet, keys: Any, homes: Sequence[str]) -> Any:
    """Return the split folder that each key starts with, or else that holds its list."""
    top = pc.extract_regex(keys, rf"^(?P<split>(?i:{'|'.join(sorted(SPLIT_FOLDERS))}))/")
    by_list = sheet.by_file([home if home.lower() in SPLIT_FOLDERS else None for home in homes])
    return pc.coalesce(pc.struct_field(top, "split"), by_list)


def warn_of_unread_splits(
    sheet: Sheet, roles: Roles, keys: Any, homes: Sequence[str], options: PackOptions
) -> None:
    """Warn if a column, a list's name or a folder holds images out, and they train all the same."""
    start = "--split divides every image" if options.split else "Every image goes to train"
    if sign := next(_signs(sheet, roles, keys, homes, options), None):
        instead = " in place of --split" * bool(options.split)
        sheet.warn(f"{start}, though {sign[0]}. To keep those images out, {sign[1]}{instead}.")


def _signs(
    sheet: Sheet, roles: Roles, keys: Any, homes: Sequence[str], options: PackOptions
) -> Iterator[tuple[str, str]]:
    """Yield what seems to hold images out, and the way to follow it."""
    taken = {roles.path, *roles.labels, *(".".join(way[:-1]) for way in sheet.fields.values())}
    titles = {n: n.rpartition(".")[2] for n in (*sheet.columns, *sheet.fields) if n not in taken}
    if len(roles.labels) == 1 and not options.label_column:
        # A label that only its place shows may be a split: under `is_valid`, or in `partition.txt`.
        title = sheet.header.get(roles.labels[0], "")
        in_partition = sheet.files and all(map(_ALL_SPLITS.search, sheet.files))
        if role_of(title) != "label" and (title or in_partition):
            titles[roles.labels[0]] = "split" if in_partition else title
    for name, title in () if options.split_column else titles.items():
        if values := _split_like(sheet, name, title):
            way = f"give --split-column {shlex.quote(name)}"
            named_so = all(map(is_split_name, values)) and any(map(split_in, values))
            if not (named_so or _yes_or_no(name, values)):
                way += f" and {_map_for(values)}"
            yield f"column {name!r} says {some(values)}", way

    root = (options.image_root or "").rpartition("/")[2]
    by_list = {
        file: split_in(file.rpartition("/")[2])
        or split_in(root if _is_only_a_split(root) else home)
        for file, home in zip(sheet.files, homes or [""], strict=False)
    }
    steps = {step for folder in distinct(parents(keys)) for step in folder.split("/")}
    by_folder = {step: split_in(step) for step in sorted(steps) if _is_only_a_split(step)}
    for places in (by_list, by_folder):
        if held_out := [place for place, split in places.items() if split not in (None, "train")]:
            pairs = [f"{place}={split}" for place, split in places.items() if split]
            way = f"give --split-map {shlex.quote(','.join([*pairs, '*=train']))}"
            if len(places) == 1 and places is by_list:
                way = f"give --split-name {places[held_out[0]]}"
            yield f"the name or folder of {some(held_out)} says otherwise", way

    sample = keys.take(np.arange(0, len(keys), len(keys) // 10_000 + 1))
    training, for_tests = (
        sample.filter(matches(sample, rf"(?i:(.*/)?({word})[_-]?[0-9][^/]*)"))
        for word in ("train(ing)?", "test(ing)?|val(id|idation)?")
    )
    if len(training) and len(for_tests):
        yield f"names such as {for_tests[0]} say otherwise", "add a column named split to the list"


def _is_only_a_split(folder: str) -> bool:
    """Tell `val2017` and `test_images` from the class `test_tube`."""
    rest = re.sub(r"(?i)images?|imgs?|data|set|seg|bounding|box|[\W\d_]", "", folder).lower()
    return rest in USUAL_SPLITS or rest in ("query", "gallery")


def _split_like(sheet: Sheet, name: str, title: str) -> list[str]:
    """Return the few values of a column whose title or words speak of splits, or else none."""
    spellings: list[str] = []
    if len(set(sheet.sample(name))) <= _FEW_SPLITS:
        with suppress(ShardkitError):  # a column of bytes
            spellings = pc.unique(sheet.text(name)).drop_null()[: _FEW_SPLITS + 1].to_pylist()
    values = sorted({spelling.lower() for spelling in spellings})
    answers = _yes_or_no(title, values)
    said = [answers.get(s.lower()) or split_in(s) or _SHORT_FOR.get(s.lower()) for s in spellings]
    titled = _SPLIT_TITLE.fullmatch(squeezed(title)) or split_in(title) or answers
    # `te` alone may be Telugu, so abbreviations count only beside a value for training.
    plain = "train" in said or any(map(split_in, spellings)) or squeezed(title) == "mode"
    worded = plain and set(said) - {None, "train"} and 2 * said.count(None) <= len(said)
    holds_out = len(said) <= _FEW_SPLITS and set(said) != {"train"}
    return values if holds_out and (titled or worded) else []
