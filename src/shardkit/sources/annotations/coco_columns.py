"""From COCO's images to meta columns. An image's objects become lists with an item for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardkit.errors import ShardkitError, UsageError
from shardkit.format import annotation_columns as names
from shardkit.format.keys import LABEL_SETS, META_TYPES
from shardkit.sources.annotations.coco_file import CATEGORY, Entry, Image
from shardkit.sources.lists.cells import Column
from shardkit.text import counted, some

Typed = tuple[str, Any]  # a meta type, and a value for each image
Maker = Callable[[], Typed]

_RENAMED = {"id": "annotation_ids", "category_id": "category_ids"}
_USUAL = {"bbox", CATEGORY, "area", "iscrowd", "segmentation", "keypoints"}
_OF_OBJECTS = (*names.MEASURED, names.CATEGORIES, names.CROWDS, *_RENAMED.values())
_SLACK = 1.5  # pixels by which rounding may push a box past the edge


def meta_columns(
    images: Sequence[Image], chosen: Sequence[str] | None, known: Mapping[str, str]
) -> dict[str, Typed]:
    """Return all columns, or the `chosen` ones. A dataset's own keep their `known` type."""
    makers = _makers(images, known)
    if chosen is not None:
        if unknown := sorted(set(chosen) - {*makers, "none"}):
            raise UsageError(f"--meta-columns: there is no {unknown[0]}, only {some(makers, 20)}.")
        needed = [names.FRAME] * any(name in names.MEASURED for name in chosen)
        makers = {name: make for name, make in makers.items() if name in (*chosen, *needed)}
    made = {name: make() for name, make in makers.items()}
    for name, (kind, _) in made.items():
        if known.get(name, kind) != kind:
            raise ShardkitError(
                f"The dataset stores the meta column {name} as {known[name]}, and here it is "
                f"{kind}. Leave it out with --meta-columns, or pack into a new folder."
            )
    return made


def _makers(images: Sequence[Image], known: Mapping[str, str]) -> dict[str, Maker]:
    fields = _fields(chain.from_iterable(image.objects or () for image in images))

    def each(value: Callable[[Entry], Any]) -> Iterable[Any]:
        return (None if its.objects is None else [*map(value, its.objects)] for its in images)

    def typed(kind: str, values: Iterable[Any]) -> Maker:
        return lambda: (kind, _in_batches(values, META_TYPES[kind]))

    def any_has(field: str) -> bool:
        return field in fields and any(o.get(field) for its in images for o in its.objects or ())

    makers: dict[str, Maker] = {}
    if any_has("bbox"):
        makers[names.BOXES] = typed("list<float>", map(_boxes, images))
    if fields:
        makers[names.CATEGORIES] = typed("list<string>", each(lambda its: its[CATEGORY]))
    if any_has("bbox") or "iscrowd" in fields:
        makers[names.CROWDS] = typed("list<int>", each(lambda its: int(its.get("iscrowd") or 0)))
    if any_has("area"):
        makers[names.AREAS] = typed("list<float>", each(_area))
    if any_has("segmentation"):
        segments = each(lambda its: its.get("segmentation", b"null"))
        texts = (None if its is None else b"[%b]" % b",".join(its) for its in segments)
        makers[names.SEGMENTATION] = typed("json", texts)
    if any_has("keypoints"):
        points = each(lambda its: its.get("keypoints"))
        makers[names.KEYPOINTS] = partial(_inferred, names.KEYPOINTS, points, "json")
    if not fields and any(image.objects == [] for image in images):  # an append of negatives
        for name in filter(known.__contains__, _OF_OBJECTS):
            makers[name] = partial(_inferred, name, (its.objects for its in images), known[name])
    sizes = [_size(image) for image in images]
    if makers.keys() & names.MEASURED:
        drawn = (None if i.objects is None else size for i, size in zip(images, sizes, strict=True))
        makers[names.FRAME] = typed("list<int>", drawn)
    if any(sizes):
        makers["original_size"] = typed("list<int>", sizes)
    if any(image.captions is not None for image in images):
        makers["captions"] = typed("list<string>", (image.captions for image in images))

    def add(name: str, values: Iterable[Any], prefix: str) -> None:
        while name in (*makers, *names.MEASURED, names.FRAME, LABEL_SETS):
            name = prefix + name
        makers[name] = partial(_inferred, name, values, known.get(name))

    for field in sorted(_fields(image.fields for image in images) - {"width", "height"}):
        values = [image.fields.get(field) for image in images]
        add("image_id" if field == "id" else field, values, "image_")
    for field in sorted(fields - _USUAL):
        add(_RENAMED.get(field, field), each(partial(_field, field)), "object_")
    return makers


def _in_batches(values: Iterable[Any], arrow: pa.DataType) -> pa.ChunkedArray:
    rest = iter(values)
    batches = iter(lambda: list(islice(rest, 4096)), [])
    return pa.chunked_array([pa.array(batch, arrow) for batch in batches], arrow)


def _fields(entries: Iterable[Entry]) -> set[str]:
    return set[str]().union(*entries)


def _field(name: str, entry: Entry) -> Any:
    return entry.get(name)


def _area(entry: Entry) -> float:
    return math.nan if entry.get("area") is None else float(entry["area"])


def _boxes(image: Image) -> list[float] | None:
    if image.objects is None:
        return None
    if not all(its.get("bbox") for its in image.objects):
        raise ShardkitError(
            f"An annotation of {image.name} has no bbox, and others have one. Give it a box or "
            "remove it, or leave the boxes out with --meta-columns."
        )
    return [float(number) for its in image.objects for number in its["bbox"]]


def _size(image: Image) -> list[int] | None:
    """Return the width and height, which some tools write as text, or as 0 for unknown."""
    try:
        size = [float(image.fields[side]) for side in ("width", "height")]
    except (KeyError, TypeError, ValueError):
        return None
    return [round(side) for side in size] if all(1 <= side < 1e9 for side in size) else None


def _inferred(name: str, values: Iterable[Any], kind: str | None) -> Typed:
    """Return the values as `kind` if they fit it, and otherwise as the narrowest type."""
    values = list(values)
    if (plain := _plain_kind(values)) and kind in (None, plain):  # saves the way through JSON
        with suppress(OverflowError):
            return plain, _in_batches(values, META_TYPES[plain])
    column = Column.of_objects(values, name)
    if kind and (fitted := column.as_kind(kind, name)) is not None:
        return kind, fitted
    return column.narrowest(name)


def _plain_kind(values: list[Any]) -> str | None:
    """Return the kind if the values are all text or all integers, or lists of one of those."""
    types, form = set(map(type, values)) - {type(None)}, "{}"
    if types == {list}:
        types, form = set(map(type, chain.from_iterable(filter(None, values)))), "list<{}>"
    item = {int: "int", str: "string"}.get(types.pop()) if len(types) == 1 else None
    return item and form.format(item)


def doubts(images: Sequence[Image]) -> list[str]:
    """Warn of boxes that may be in another form than pixels of x, y, width and height."""
    owners, rows = [], []
    for image in images:
        size = _size(image)
        for entry in image.objects or ():
            if size and entry.get("bbox"):
                owners.append(image.name)
                rows += entry["bbox"]
                rows += size
    if not rows:
        return []
    corner, extent, frame = np.array(rows, float).reshape(-1, 3, 2).transpose(1, 0, 2)
    if max(corner.max(), extent.max()) <= 1 < frame.min():
        return ["No number in any box is above 1. COCO's boxes are in pixels, not in fractions."]
    outside = ((corner < -_SLACK) | (corner + extent > frame + _SLACK)).any(axis=1)
    if not outside.any():
        return []
    corners = " They may be two corners, where COCO has x, y, width and height."
    return [
        f"{counted(int(outside.sum()), 'box reaches', 'boxes reach')} past the image's edge, first "
        f"in {owners[outside.argmax()]}, and will be stored so."
        + corners
        * bool(((corner < extent) & (extent <= frame + _SLACK)).all())
    ]
