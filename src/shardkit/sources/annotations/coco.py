"""COCO JSON files as the source: instances, captions or both, of one split or several.

A file's name says its split. Files of one split are joined by their images' paths, and the images
are found as those of a list are. The categories become the classes, and an image is labelled with
those of its objects, as under --multi-label.

A file whose `annotations` are empty has two readings. If its split has objects, here or in the
dataset, its images show none. Otherwise it is a test set, whose images are not annotated.
"""

from __future__ import annotations

import gc
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.annotation_columns import BOXES, CATEGORIES
from shardkit.format.keys import LABEL_SETS, META_PREFIX
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.reading.key_tables import commit_keys
from shardkit.sources.annotations import coco_columns, coco_file
from shardkit.sources.annotations.coco_file import CATEGORY, CocoFile, Image
from shardkit.sources.base import SPLIT_FOLDERS, Inventory, refuse_options
from shardkit.sources.containers.names import list_files
from shardkit.sources.folder_layout import split_in
from shardkit.sources.lists import files
from shardkit.sources.lists.source import TableSource
from shardkit.storage import Store, is_remote, open_store, relative_to
from shardkit.text import counted, some

_UNUSED = (
    "path_column",
    "label_column",
    "split_column",
    "columns",
    "list_columns",
    "label_pattern",
)
_PROBES = 8  # images looked for, to learn which folder holds a file's images
_POSITION = "position"


def recognise(
    sources: Sequence[str], options: PackOptions, given: PackOptions
) -> CocoSource | None:
    """Take JSON files if the first is COCO. Any other JSON is a list."""
    locations = sorted(set(list_files(sources, options.access)))
    home = _common_folder(locations)
    named = {(home and relative_to(file, home)) or file: file for file in locations}
    if not (loaded := _load(named, options)):
        return None
    refuse_options(given, [*_UNUSED, *["labels"] * (given.labels != "none")], "COCO file")
    if not (root := options.image_root or home):
        raise UsageError("The files share no folder. Say where the images are with --image-root.")
    return CocoSource(named, root, options, *loaded)


def _common_folder(locations: Sequence[str]) -> str | None:
    steps = posixpath.commonprefix([location.split("/")[:-1] for location in locations])
    home = "/".join(steps) or "/"
    return None if any(map(is_remote, locations)) and len(steps) < 3 else home


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of new dicts and lists hold no cycle, and searching them would double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def _load(named: Mapping[str, str], options: PackOptions) -> tuple[list[CocoFile], str] | None:
    """Return the parsed files and a digest of them, or None if the first is not COCO."""
    parsed: list[CocoFile] = []
    digest = xxhash.xxh3_128()
    for name, location in named.items():
        with closing(files.contents({name: location}, options)) as contents:
            (content,) = contents
        digest.update(f"{name}\0{len(content.data)}\0".encode())
        digest.update(content.data)
        try:
            data = content.binary().read_buffer() if content.gzipped else content.data
            file = coco_file.parse(name, memoryview(data), options.encoding)
        except (OSError, pa.ArrowException) as error:
            raise ShardkitError(f"{name} cannot be unzipped ({error}). Copy it again.") from None
        if file is None and not parsed:
            return None
        if file is None:
            raise UsageError(f"{parsed[0].name} is COCO and {name} is not. Leave one of them out.")
        parsed.append(file)
    return parsed, digest.hexdigest()


class CocoSource:
    kind = "coco"
    members: pa.Table | None = None  # set where the images are in archives: their listing

    def __init__(
        self,
        named: Mapping[str, str],
        root: str,
        options: PackOptions,
        parsed: list[CocoFile],
        digest: str,
    ) -> None:
        """`named` has each file's location by its short name."""
        self.root, self.options, self._named, self._digest = root, options, named, digest
        self._parsed: list[CocoFile] | None = parsed  # which saves reading the files again
        self._labelled = options.labels != "none" and any(
            image.objects for file in parsed for image in file.images
        )
        self._has_empty_file = any(file.is_empty for file in parsed)
        self._annotated: set[str] = set()  # the dataset's splits that have objects

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_parsed": None}

    def fit_to(self, store: Store, base: Manifest | None) -> PackOptions:
        """Take note of the dataset. Return the options with --multi-label, which objects imply."""
        if base and self._has_empty_file:
            self._annotated = _annotated_splits(store, base)
        if not self._labelled:
            return self.options
        if base and not base.multi_label:
            raise UsageError(
                "COCO gives an image several classes, and the dataset has one label or none. Pack "
                "into a new folder, or give --labels none: each box still names its category."
            )
        return replace(self.options, multi_label=True)

    def signature(self) -> str:
        return self._digest

    def parts(self, count: int) -> list[Any]:
        return []  # `inventory` lists the images itself

    def list_part(self, part: Any) -> pa.Table:
        return pa.table({})

    @_collector_paused()
    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        try:
            return self._inventory(self._take_parsed(), known_meta)
        except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair
            raise ShardkitError(
                f"{some(self._named)} has text that is no Unicode: {error.object!a:.200}. "
                "Correct it."
            ) from None

    def _inventory(self, parsed: list[CocoFile], known_meta: Mapping[str, str]) -> Inventory:
        options = self.options
        warnings = [warning for file in parsed for warning in file.warnings]
        splits = _splits(self._named, options, warnings)
        parts = [(file, self._folder_of(file, warnings), splits[file.name]) for file in parsed]
        placed = _joined(parts, self._annotated)
        found = self._find(list(placed))
        rows, images = found.table.drop_columns(META_PREFIX + _POSITION), list(placed.values())
        images = [images[at] for at in found.table[META_PREFIX + _POSITION].to_pylist()]
        rows = rows.append_column("split", pa.array([split for split, _ in images]))
        described = [image for _, image in images]

        found.meta = {}
        found.warnings = [*warnings, *found.warnings, *coco_columns.doubts(described)]
        found.roles = {"path": f"file_name, under {self.root}"}
        if set(splits.values()) != {"train"}:
            found.roles["split"] = "the names of the files"
        has_objects = any(image.objects is not None for image in described)
        if self._labelled or (has_objects and options.multi_label and options.labels != "none"):
            found.classes = list(dict.fromkeys(name for file in parsed for name in file.classes))
            found.roles["label"] = "the categories of each image's objects"
            rows = rows.append_column("labels", _labels(images, found.warnings))
        if options.group_column:
            found.roles["group"] = f"the images' field {options.group_column!r}"
            rows = rows.append_column("group", _groups(described, options.group_column))
        made = coco_columns.meta_columns(described, options.meta_columns, known_meta)
        for name, (kind, values) in made.items():
            found.meta[name], rows = kind, rows.append_column(META_PREFIX + name, values)
        found.table = rows
        return found

    def _take_parsed(self) -> list[CocoFile]:
        parsed, self._parsed = self._parsed, None
        if parsed is None:
            parsed, digest = _load(self._named, self.options) or ([], "")
            if digest != self._digest:
                raise ShardkitError(f"{some(self._named)} changed during the pack. Run it again.")
        return parsed

    def _find(self, paths: list[str]) -> Inventory:
        """Return the images' files, each with its position among the paths as meta."""
        if not paths:
            raise ShardkitError(f"There are no images in {some(self._named)}, so nothing to pack.")
        options = self.options
        finding = PackOptions(
            image_root=self.root,
            path_column="file_name",
            labels="none",
            split_name="train",
            meta_columns=[_POSITION],
            loose_paths=options.loose_paths,
            extensions=options.extensions,
            max_skipped=options.max_skipped,
            anonymous=options.anonymous,
            billing_project=options.billing_project,
        )
        table = pa.table({"file_name": paths, _POSITION: range(len(paths))})
        listed = TableSource(table, finding, f"the images of {some(self._named, 2)}")
        listed.members = self.members
        return listed.inventory([], {})

    def _folder_of(self, file: CocoFile, warnings: list[str]) -> str:
        """Return the folder under the root where a file's images are: the one that has most.

        That is the root itself, the file's own folder, or `train2017` for `instances_train2017`.
        """
        location = self._named[file.name]
        own = relative_to(posixpath.dirname(location), self.root) or ""
        word = re.split("[_.]", posixpath.basename(location).partition(".json")[0])[-1]
        starts = ["", own] if self.options.image_root else [own]
        below = ["", word, f"images/{word}", "images", "data"]
        folders = dict.fromkeys(posixpath.join(start, its, "") for its in below for start in starts)
        names = [image.name for image in file.images[:: len(file.images) // _PROBES + 1]]
        probes = [name.replace("\\", "/") for name in names if not re.search(r"^/|:|\.\.|\0", name)]
        held = {its: self._count([its + name for name in probes]) for its in folders}
        best, *rivals = (its for its in held if held[its] == max(held.values()))
        if rivals and held[best]:
            warnings.append(
                f"The images of {file.name} are taken from {posixpath.join(self.root, best)}, and "
                f"{posixpath.join(self.root, rivals[0])} has files of the same names. If those "
                "are meant, give their folder as --image-root."
            )
        return best

    def _count(self, paths: list[str]) -> int:
        """Return how many of the files are there."""
        if self.members is None:
            return sum(map(bool, map(open_store(self.root, self.options.access).stat, paths)))
        wanted = pa.array(paths, pa.large_string())
        return len(self.members["name"].filter(pc.is_in(self.members["name"], wanted)))


def _splits(named: Mapping[str, str], options: PackOptions, warnings: list[str]) -> dict[str, str]:
    """Return each file's split: by --split-map, or as its name or its folder's says."""
    if options.split_name:
        return dict.fromkeys(named, options.split_name)
    places = {name: [name, *location.split("/")[:-3:-1]] for name, location in named.items()}
    if renamed := options.split_map:
        mapped = {n: [renamed.get(p.lower()) for p in (*its, "*")] for n, its in places.items()}
        said = {name: next(filter(None, splits), None) for name, splits in mapped.items()}
    else:
        said = {name: split_in(its[1]) or _split_of_folder(its[2]) for name, its in places.items()}
    splits = set(said.values())
    if None in splits and (renamed or splits - {None, "train"}):
        pairs = ",".join(f"{name}={split or '?'}" for name, split in said.items())
        raise UsageError(
            f"Nothing says which split {some(name for name in said if not said[name])} is. Give "
            f"--split-map {shlex.quote(pairs)} with a split for each ?."
        )
    if options.split and "train" not in splits and len(splits) == 1 and not options.append:
        if None not in splits:
            warnings.append(f"--split divides {some(named)}, though the name says {splits.pop()}.")
        return dict.fromkeys(named, "train")
    for name in (name for name in said if not said[name]):
        if re.search("(?i)val|test", places[name][1]):
            warnings.append(f"{name} goes to train. If it is held out, give --split-name.")
    return {name: split or "train" for name, split in said.items()}


def _split_of_folder(name: str) -> str | None:
    """Read `valid` and `val2017`, and not `test_project`."""
    word = name.lower().rstrip("0123456789")
    return word if word in SPLIT_FOLDERS else None


def _annotated_splits(store: Store, base: Manifest) -> set[str]:
    """Return the splits of a dataset whose records say which objects they show."""
    names = [META_PREFIX + name for name in (BOXES, CATEGORIES, *[LABEL_SETS] * base.multi_label)]
    return {
        split
        for commit in base.commits
        for rows in commit_keys(store, commit, ["split", *names])
        for values in rows.drop_columns("split").columns
        for split in rows["split"].filter(values.is_valid()).unique().to_pylist()
    }


def _joined(
    parts: Sequence[tuple[CocoFile, str, str]], annotated: set[str]
) -> dict[str, tuple[str, Image]]:
    """Take each file with its folder and split. Return each image and its split, by its path.

    `annotated` are the splits that have objects in the dataset.
    """
    annotated = annotated | {s for file, _, s in parts if any(i.objects for i in file.images)}
    negatives = []
    placed: dict[str, tuple[str, Image]] = {}
    first: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for file, start, split in parts:
        seen: set[str] = set()
        for image in file.images:
            path = image.name if is_remote(image.name) else posixpath.join(start, image.name)
            path = spellings.setdefault(posixpath.normpath(path.replace("\\", "/")), path)
            other_split, other = placed.setdefault(path, (split, image))
            both = f"{first.setdefault(path, file.name)} and {file.name}"
            if path in seen:
                raise ShardkitError(f"{file.name} lists {image.name} twice. Remove one of the two.")
            seen.add(path)
            if other_split != split:
                raise UsageError(
                    f"{both} both have {path}, which would be in {other_split} and in {split}. "
                    "Remove it from one. If they are two images, pack one file, and add the other "
                    "with --append and its own --image-root."
                )
            if other is not image:
                _merge(other, image, both)
            if file.is_empty and split in annotated:
                negatives.append(other)
    for image in negatives:
        image.objects = image.objects or []  # another file may have some for it
    return placed


def _merge(image: Image, more: Image, both: str) -> None:
    if image.objects is not None and more.objects is not None:
        raise UsageError(
            f"{both} both have objects for {image.name}, so its boxes might come twice. Give one "
            "file of instances or of keypoints for each split."
        )
    # The size that counts is the one that the objects were drawn on.
    first, second = (image, more) if more.objects is None else (more, image)
    image.fields, image.objects = second.fields | first.fields, first.objects
    if more.captions is not None:
        image.captions = [*(image.captions or ()), *more.captions]


def _labels(images: Sequence[tuple[str, Image]], warnings: list[str]) -> pa.Array:
    labelled = {split for split, image in images if image.objects is not None}
    if bare := [its.name for split, its in images if its.objects is None and split in labelled]:
        warnings.append(
            f"No file of instances lists {counted(len(bare), 'image')}, such as {bare[0]}. They "
            "are packed without boxes or labels, which is not the same as showing no object."
        )
    names = (
        None if image.objects is None else [its[CATEGORY] for its in image.objects]
        for _, image in images
    )
    return pa.array(list(names), pa.list_(pa.large_string()))


def _groups(images: Sequence[Image], field: str) -> pa.Array:
    for image in images:
        if image.fields.get(field) is None:
            raise UsageError(
                f"--group-column: the image {image.name} has no {field}, only "
                f"{some(image.fields, 9)}. Every image needs a group."
            )
    return pa.array([str(image.fields[field]) for image in images], pa.large_string())
