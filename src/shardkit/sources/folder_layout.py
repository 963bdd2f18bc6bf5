"""From a listing of files to images, whose folders name their splits and classes.

Top folders such as `train` and `val` are splits, and the folders in them are classes. Anything
deeper needs --labels. Some folders are no classes though they lie where classes would: `images`
beside `masks`, or the numbered batches of a downloader. Those are refused or pointed out.
"""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit import images
from shardkit.errors import ShardkitError, UsageError
from shardkit.format.layout import is_split_name
from shardkit.options import PackOptions
from shardkit.sources import columns, extensions
from shardkit.sources.base import SPLIT_FOLDERS, TRAINING, Inventory, check_count
from shardkit.storage import listing as listings
from shardkit.text import counted, some

OTHER_CASE = "another letter case than the glob"
OUTSIDE_ROOT = "outside the image root"
LIST_EXTENSIONS = ("csv", "tsv", "jsonl", "parquet")

Answers = dict[str, bool]
"""What only a whole listing can tell. An empty one is filled in; a full one is followed."""

_JUNK_FOLDERS = frozenset({"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN"})
_TEXT = pa.dictionary(pa.int32(), pa.string())
_IMAGES = pa.schema(
    [
        ("key", pa.large_string()),
        ("size", pa.int64()),
        ("version", pa.int64()),
        ("folder", _TEXT),
        ("detail", _TEXT),
        ("rare", _TEXT),  # its extension, if that is one of the rare ones
    ]
)

_SAYS_SPLIT = re.compile(
    r"(?<![a-z])(train|val|test|dev|eval|hold_?out|held_?out|query|gallery)"
    r"(?:ing|id|idation|idate|uation|val)?(?:sets?|lists?|data|images|labels)?(?![a-z])"
)
_PICTURES = re.compile(r"(?i)(?:(?:jpe?g|png|rgb|raw|all)[\W_]?)?(?:images?|imgs?)|rgb")
_OVERLAYS = re.compile(r"(?i)mask|label|annot|segment|depth|trimap|truth|^(?:gt|seg|ann)")
_ONLY_OVERLAYS = re.compile(r"(?i)masks|labels|annotations?|segmentations?|gt|ground[\W_]?truth")
_BATCH = re.compile(r"(?i).*(?<![a-z])(?:part|batch|shard|chunk|fold|images?)[\W_]*[0-9]+")

Path = tuple[str, ...]

_CHOICES: dict[str, Callable[[Path], str | None]] = {
    "top": lambda path: path[0] if path else None,
    "parent": lambda path: path[-1] if path else None,
    "path": lambda path: "/".join(path) or None,
    "none": lambda path: None,
}


class Layout(NamedTuple):
    """Each image's split and class, null where its folders name none."""

    split: pa.DictionaryArray
    label: pa.DictionaryArray
    roles: dict[str, str]


@dataclass
class _Others:
    """The files that are no images: how many, and a few of those that may explain a gap."""

    counts: Counter[str] = field(default_factory=Counter)
    links: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)


def inventory_of(
    listing: pa.Table | Iterable[pa.Table],
    options: PackOptions,
    folder: str = "",
    answers: Answers | None = None,
) -> Inventory:
    """Sort a listing into images and other files. `folder` is the source's own name in it."""
    others, batches, count = _Others(), [], 0
    answers, is_piece = {} if answers is None else answers, bool(answers)
    for part in [listing] if isinstance(listing, pa.Table) else listing:
        for batch in part.to_batches(65_536):
            batches.append(_images(batch, folder, extensions.taken(options), others))
            check_count(count := count + len(batches[-1]))
    table, warnings = pa.Table.from_batches(batches, _IMAGES), []
    rare = {f".{name}": n for name, n in columns.tally(table["rare"].cast("string")).items()}
    if answers.setdefault("mixed extensions", bool(rare and table["rare"].null_count)):
        others.counts.update(rare)
        warnings.append(extensions.left_out(rare, options))
        table = table.filter(table["rare"].is_null())
    if (rare or options.extensions) and extensions.any_heic(table["key"]):
        images.require_heic()

    split, label, roles = read_folders(table["folder"], folder, options, warnings, answers)
    if options.split_map and not is_piece:
        warnings += unused_in_map(options.split_map, (), columns.codes(table["folder"])[1]).values()
    if options.label_pattern:
        label = columns.extract(table["key"], options.label_pattern)
        roles["label"] = f"the key, by the pattern {options.label_pattern}"
    elif not (options.labels or options.classes or is_piece):
        warnings += _check_batches(table["key"], label, others.lists, options)
    unreadable = np.where(columns.flags(table["detail"].is_valid()), 0, -1)
    table = table.drop_columns(["folder", "rare"]).append_column("split", split)
    table = table.append_column("label", label)
    table = table.append_column("reason", columns.named(unreadable, ["unreadable"]))
    if others.links:
        warnings.append(
            f"Nothing is behind the link {some(others.links)}. If it led to a folder, its images "
            "are missing."
        )
    if others.lists and not options.labels and label.null_count == len(label):
        warnings.append(
            f"The images have no labels. If {some(others.lists)} holds them, give it, or a "
            "quoted glob of such lists, as SOURCE. One in an archive is named as data.zip/list.csv."
        )
    return Inventory(table, dict(sorted((+others.counts).items())), warnings=warnings, roles=roles)


def _each(texts: pa.Array, test: Callable[[str], bool]) -> pa.Array:
    """Ask about each distinct value of a dictionary-encoded array once."""
    return pa.array([test(text) for text in texts.dictionary.to_pylist()], pa.bool_()).take(
        texts.indices
    )


def is_hidden(path: str, source: str) -> bool:
    below = path[len(source) :].split("/")
    return any(name.startswith(".") or name in _JUNK_FOLDERS for name in below)


def _images(batch: pa.RecordBatch, source: str, taken: set[str], others: _Others) -> pa.RecordBatch:
    """Return the images of a batch, and account for the rest in `others`."""
    name, problem, ignored = batch["name"], batch["problem"], others.counts
    parent, base = columns.rsplit(name, "/")
    parent = parent.fill_null("").dictionary_encode()
    hidden = pc.or_(_each(parent, lambda path: is_hidden(path, source)), pc.starts_with(base, "."))

    unread = pc.equal(problem, listings.UNREADABLE_FOLDER).fill_null(False)
    for path in name.filter(unread).to_pylist():
        if not is_hidden(path, source):
            raise ShardkitError(
                f"Cannot read the folder {path or '.'}: permission denied. Its images would be "
                "missing, so allow reading it or move it out of the source."
            )
    hidden = pc.or_(hidden, unread)
    passed = pc.and_not(
        pc.is_in(problem, pa.array([listings.LINK_LOOP, OTHER_CASE, OUTSIDE_ROOT])), hidden
    )
    ignored.update({"hidden": hidden.true_count, **columns.tally(problem.filter(passed))})

    stem, extension = columns.rsplit(base, ".")
    extension = pc.if_else(stem.is_valid(), extension, "").dictionary_encode()
    is_image = _each(extension, lambda text: text.lower() in (*taken, *extensions.RARE))
    spellings = [text.lower() for text in extension.dictionary.to_pylist()]
    rare = pa.array([None if text in taken else text for text in spellings], pa.string())
    visible = pc.invert(pc.or_(hidden, passed))
    other = pc.and_not(visible, is_image)
    is_list = _each(extension, lambda text: text.lower() in LIST_EXTENSIONS)
    for few, rows in (
        (others.links, pc.equal(problem, listings.DANGLING_LINK)),
        (others.lists, is_list),
    ):
        few[:] = sorted({*few, *name.filter(pc.and_(other, rows)).sort()[:4].to_pylist()})[:4]
    for text, count in columns.tally(extension.filter(other)).items():
        ignored["." + text.lower() if 0 < len(text) <= 12 else "no extension"] += count

    arrays = [name, batch["size"], batch["version"], parent, problem.dictionary_encode()]
    arrays.append(rare.take(extension.indices).dictionary_encode())
    files = pa.record_batch(arrays, names=_IMAGES.names).cast(_IMAGES)
    keep = pc.and_(visible, is_image)
    return files if keep.true_count == len(keep) else files.filter(keep)


def read_folders(
    folders: Any,
    source: str,
    options: PackOptions,
    warnings: list[str],
    answers: Answers | None = None,
) -> Layout:
    """Read the folder of each image, which like `source` is relative to the image root."""
    answers = {} if answers is None else answers
    is_piece = "tops are splits" in answers
    where, distinct = columns.codes(folders)
    above = tuple(source.split("/")) if source else ()
    paths = [tuple(folder.split("/")) if folder else () for folder in distinct]
    # The folders between the image root and the source count only if they start with a split.
    if above and above[0].lower() not in {*SPLIT_FOLDERS, *(options.split_map or ())}:
        paths = [path[len(above) :] for path in paths]
    splits: list[str | None] = [None] * len(paths)
    roles, warned = {}, len(warnings)
    if options.split_map:
        places = [mapped_folder(path, options.split_map) for path in paths]
        if answers.setdefault("mapped", any(places)):
            splits = [place[1] if place else options.split_map.get("*") for place in places]
            paths = [
                p[: at[0]] + p[at[0] + 1 :] if at else p
                for p, at in zip(paths, places, strict=True)
            ]
            roles["split"] = "the folders that --split-map names"
    if not is_piece:
        answers["tops are splits"] = not roles and _tops_are_splits(paths, options, warnings)
        answers["no folders"] = not any(paths)
    if answers["tops are splits"]:
        _refuse_unfit_splits({path[0] for path in paths if path})
        splits = [path[0].lower() if path else None for path in paths]
        paths, roles["split"] = [path[1:] for path in paths], "the top folders"
    elif options.labels == "parent" and answers["no folders"]:
        paths = [above for _ in paths]
    unexplained = not (
        is_piece or roles or warnings[warned:] or options.split_name or options.split_map
    )
    if unexplained and (alike := _split_like(paths)):
        warnings.append(_offer_split_map(alike))

    if not options.labels and not options.label_pattern and any(len(path) > 1 for path in paths):
        raise UsageError(_ask_for_labels(paths))
    choice = "none" if options.label_pattern else options.labels or "top"
    labels = list(map(_CHOICES[choice], paths))
    if classes := set(filter(None, labels)):
        roles["label"] = {"path": "all folders"}.get(choice, f"the {choice} folder")
        roles["label"] += " below the split" * ("split" in roles and choice != "parent")
    if not options.labels and len(classes) == 1 and not options.append:
        warnings.append(
            f"There is only one class, {min(classes)}. If that folder just wraps the images, give "
            "it as the source, or use --labels none or --label-pattern."
        )
    elif not (options.classes or is_piece):
        warnings += _check_wrappers(splits, labels, options)
    by_folder = (columns.codes(pa.array(names, pa.string())) for names in (splits, labels))
    split, label = (columns.named(numbers[where], names) for numbers, names in by_folder)
    return Layout(split, label, roles)


def mapped_folder(path: Sequence[str], split_map: Mapping[str, str]) -> tuple[int, str] | None:
    """Return the position of the first folder that --split-map names, and its split."""
    named = ((n, split_map.get(folder.lower())) for n, folder in enumerate(path))
    return next(((n, split) for n, split in named if split), None)


def unused_in_map(
    split_map: Mapping[str, str], files: Iterable[str], folders: Iterable[str]
) -> dict[str, str]:
    """Return a warning for each name that fits nothing, if `*` takes what it was meant for."""
    if "*" not in split_map:
        return {}
    steps = (step for folder in folders for step in folder.split("/"))
    unused = set(split_map).difference("*", map(str.lower, files), map(str.lower, steps))
    return {
        name: f"--split-map names {name}, which is no list or folder here. If it is misspelt, its "
        f"images went to {split_map['*']}, by the *."
        for name in sorted(unused)
    }


def split_in(name: str) -> str | None:
    """Return the split that a name such as `PublicTest` or `val2017.txt` mentions, for warnings."""
    words = _SAYS_SPLIT.findall(_words(name))
    return "train" if "train" in words else str(words[0]) if words else None


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _offer_split_map(folders: Sequence[str]) -> str:
    pairs = ",".join(f"{name}={split_in(name)}" for name in folders)
    return (
        f"The folders {some(folders)} look like splits, but were not read as such. If they are, "
        f"give --split-map {shlex.quote(pairs)}."
    )


def _check_wrappers(
    splits: Sequence[str | None], labels: Sequence[str | None], options: PackOptions
) -> list[str]:
    """Notice a folder such as `images` among the classes."""
    classes: dict[str | None, set[str]] = {}
    for split, label in zip(splits, labels, strict=True):
        classes.setdefault(split, set()).update(filter(None, [label]))
    trained = set[str]().union(*(classes.get(split, ()) for split in TRAINING))
    for split, names in classes.items():
        alone = len(names) == 1 and len(trained) > 1 and not names & trained
        for name in sorted(names):
            if not (_PICTURES.fullmatch(name) or (alone and name.lower() in SPLIT_FOLDERS)):
                continue
            overlays = sorted(filter(_OVERLAYS.search, names))
            way = "give --labels none, or other --labels"
            if alone:
                way = (
                    "give the training folder as SOURCE, and then add this one with --append "
                    f"--split-name {split} and either its list of labels or --labels none"
                )
            elif overlays:
                way = (
                    f"give FOLDER/{name} as SOURCE, and store each image's file in {overlays[0]} "
                    f"with --attach mask=FOLDER/{overlays[0]}. Or leave out {some(overlays)} with "
                    f"a quoted glob as SOURCE, such as 'FOLDER/**/{name}/**', and give --labels "
                    "none"
                )
            problem = (
                f"The folder {name}{f' in {split}' * bool(split)} is read as a class. If it only "
                f"holds the images, {way}. If it is a class, list all classes with --classes."
            )
            if (alone or (overlays and not options.labels)) and not options.append:
                raise UsageError(problem)
            return [problem]
        # `masks` beside `original`, but not beside `no_masks`, nor among many classes.
        overlays = list(filter(_OVERLAYS.search, names))
        if 1 < len(names) < 5 and len(overlays) == 1 and _ONLY_OVERLAYS.fullmatch(overlays[0]):
            return [
                f"The folder {overlays[0]} is read as a class. If it describes the other images, "
                f"give their folder as SOURCE with --attach mask=FOLDER/{overlays[0]}, or leave it "
                "out with a quoted glob as SOURCE. If it is a class, list all classes with "
                "--classes."
            ]
    return []


def _check_batches(keys: Any, label: Any, lists: Sequence[str], options: PackOptions) -> list[str]:
    """Notice folders that only divide the files: `part_2`, or `00003` with 000030017.jpg in it."""
    classes, rows = label.dictionary.to_pylist(), np.arange(0, len(keys), len(keys) // 200 + 1)
    folders = zip(keys.take(rows).to_pylist(), label.take(rows).to_pylist(), strict=True)
    files = [(key.rpartition("/")[2].partition(".")[0], name) for key, name in folders if name]
    numbered = all(
        name.isdigit() and stem.isdigit() and 2 < len(name) <= len(stem)
        and stem.startswith(name.rstrip("0"))
        for stem, name in files
    )  # fmt: skip
    if len(classes) < 2 or not (numbered or all(map(_BATCH.fullmatch, classes))):
        return []
    problem = (
        f"The folders {some(classes)} look like batches of files, and not like classes. If they "
        "are batches, give --labels none. If they are classes, give --labels top."
    )
    if numbered and f"{classes[0]}.parquet" in lists and not options.append:  # as img2dataset has
        raise UsageError(problem)
    return [problem]


def _tops_are_splits(paths: list[Path], options: PackOptions, warnings: list[str]) -> bool:
    """Tell train/ the split from train/ the class, which CIFAR-100 has."""
    tops = {path[0] for path in paths if path}
    known = {top for top in tops if top.lower() in SPLIT_FOLDERS}
    others = sorted(tops - known)
    if not known or not others:
        return bool(known)
    nested = any(len(path) > 1 and path[0] in known for path in paths)
    if len(known) > 1 and (nested or len(others) < len(known)):
        warnings.append(f"Beside {some(sorted(known))}, these became splits too: {some(others)}.")
        return True
    vehicle = {top.lower() for top in known} == {"train"} and not nested and len(others) > 2
    if vehicle or options.split_name:
        return False
    if all(map(split_in, others)):
        warnings.append(_offer_split_map(sorted(tops)))
    else:
        warnings.append(
            f"{some(sorted(known))} was not read as a split, because it lies beside "
            f"{some(others)}. If it is one, pack each folder with --split-name and --append."
        )
    return False


def _refuse_unfit_splits(tops: set[str]) -> None:
    known = sorted(top for top in tops if top.lower() in SPLIT_FOLDERS)
    if unfit := sorted(top for top in tops if not is_split_name(top.lower())):
        raise UsageError(
            f"Beside the splits {some(known)} lie images in {some(unfit)}, which cannot name a "
            "split. Rename it with letters, digits and _, or leave it out with a quoted glob as "
            f"the source: 'FOLDER/{{{','.join(known)}}}/**'."
        )


def _split_like(paths: list[Path]) -> list[str]:
    """Return folders such as `seg_train` and `seg_test`, but not `toy_train` and `test_tube`."""
    alike: dict[str, list[str]] = {}
    for name in sorted({name for path in paths for name in path}):
        if split_in(name):
            rest = re.sub(r"[\W\d_]", "", _SAYS_SPLIT.sub("", _words(name), 1))
            alike.setdefault(rest, []).append(name)
    mixed = (names for names in alike.values() if len({split_in(n) == "train" for n in names}) > 1)
    names = next(mixed, [])
    return [*names, *(name for name in alike.get("", ()) if name not in names)] if names else []


def _ask_for_labels(paths: list[Path]) -> str:
    deep = min(path for path in paths if len(path) > 1)
    lines = [f"Images lie deeper than class folders, as in {'/'.join(deep)}/. Choose the labels:"]
    for choice, choose in _CHOICES.items():
        classes = sorted({label for path in paths if (label := choose(path))})
        gives = f"{counted(len(classes), 'class', 'classes')}: {some(classes)}"
        lines.append(f"  --labels {choice:<7}{gives if classes else 'no labels'}")
    tops = {path[0] for path in paths if path}
    if len(tops) == 1:
        lines.append(f"All of them are under {deep[0]}/. If it only wraps them, give it as SOURCE.")
    elif any(map(split_in, tops)):
        lines.append("If the top folders are splits, name them, as in --split-map a=train,b=val.")
    return "\n".join(lines)
