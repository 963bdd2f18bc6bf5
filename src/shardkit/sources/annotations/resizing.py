"""Move boxes, keypoints and segmentation to where they lie in the image as it will be stored.

This happens while planning, from each row's `box_frame`, so that the key table and the records
agree. The writer then checks that the file really has that size.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format import annotation_columns
from shardkit.format.annotation_columns import AREAS, BOXES, EXPECTED_SIZE, FRAME, KEYPOINTS
from shardkit.format.keys import META_PREFIX, META_TYPES
from shardkit.images import DEFAULT_MAX_PIXELS, ImageRules
from shardkit.images.verdicts import Unusable, stored_size
from shardkit.options import PackOptions
from shardkit.sources import columns
from shardkit.sources.annotations import run_lengths
from shardkit.sources.base import Inventory

Size = tuple[int, int]  # width and height

_PLACES = 3  # decimals that a moved point keeps
_BATCH = 1024  # images
_POINT = r"-?[0-9]{1,9}(\.[0-9]+)?,-?[0-9]{1,9}(\.[0-9]+)?"
_POLYGON = rf"\[{_POINT}(,{_POINT})*\]"
_OBJECT = rf"\[{_POLYGON}(,{_POLYGON})*\]"
_ONLY_POLYGONS = rf"^\[{_OBJECT}(,{_OBJECT})*\]$"


def follow(found: Inventory, options: PackOptions) -> None:
    """Give each row the size that its image must have, and move what is measured in it."""
    table = found.table
    frames = table[META_PREFIX + FRAME].to_pylist() if FRAME in found.meta else [None] * len(table)
    for key, frame in zip(table["key"], frames, strict=True):
        if frame is not None and (len(frame) != 2 or min(frame) < 1):
            raise UsageError(f"The {FRAME} of {key} is {frame!r:.60}, and no width and height.")
    pixels = options.max_image_pixels or DEFAULT_MAX_PIXELS
    rules = ImageRules(resize=options.resize, max_pixels=pixels)
    old = [(frame[0], frame[1]) if frame else (1, 1) for frame in frames]
    stored = {size: _stored(size, rules) for size in set(old)}
    new = [stored[size] for size in old]
    expected = list(frames)
    for row in _without_frame(found, frames):
        if options.resize:
            raise UsageError(
                f"Nothing says which size the boxes of {table['key'][row]} were drawn on, so they "
                f"cannot follow --resize. Give the image its width and height in the annotations "
                f"(in a list, as {FRAME}), or leave out --resize."
            )
        expected[row] = []
    table = table.append_column(EXPECTED_SIZE, pa.array(expected, META_TYPES["list<int>"]))
    if old != new:
        _refuse_unmeasured(found)
        moved = [list(size) if frame else None for size, frame in zip(new, frames, strict=True)]
        table = _replaced(table, FRAME, pa.array(moved, META_TYPES["list<int>"]))
        for name in annotation_columns.measured(found.meta):
            table = _replaced(table, name, _moved(table, name, old, new))
    found.table = table


def _without_frame(found: Inventory, frames: list[Any]) -> list[int]:
    """Return the rows that describe places in an image of unknown size."""
    names = [META_PREFIX + name for name in annotation_columns.MEASURED if name in found.meta]
    rows = [row for row, frame in enumerate(frames) if frame is None]
    values = found.table.select(names).take(rows).to_pylist() if rows and names else []
    filled = (any(value not in (None, [], "[]") for value in row.values()) for row in values)
    return list(compress(rows, filled))


def _stored(size: Size, rules: ImageRules) -> Size:
    with suppress(Unusable):  # the writer skips such an image
        return stored_size(*size, rules)
    return size


def _refuse_unmeasured(found: Inventory) -> None:
    """A column of boxes that has another type than COCO's would be left behind."""
    for name in annotation_columns.MEASURED.keys() & found.meta.keys():
        if name not in annotation_columns.measured(found.meta):
            raise UsageError(
                f"The meta column {name} is {found.meta[name]}, and only as "
                f"{annotation_columns.MEASURED[name]} can it follow --resize. Leave it out with "
                "--meta-columns, or leave out --resize."
            )


def _replaced(table: pa.Table, name: str, values: Any) -> pa.Table:
    """Keep the column in its place, which is that of its feature in a record."""
    name = META_PREFIX + name
    return table.set_column(table.column_names.index(name), name, values)


def _moved(table: pa.Table, name: str, old: list[Size], new: list[Size]) -> Any:
    values = table[META_PREFIX + name]
    if name in (BOXES, AREAS):
        return _scaled(values.combine_chunks(), np.divide(new, old), is_area=name == AREAS)
    move, chunks = _keypoints if name == KEYPOINTS else _segment, []
    scales = np.divide(new, old)
    for start in range(0, len(values), _BATCH):
        texts, factors = values[start : start + _BATCH].combine_chunks(), scales[start:][:_BATCH]
        changed = (factors != 1).any(axis=1) & columns.flags(texts.is_valid())
        plain = changed & columns.flags(pc.match_substring_regex(texts, _ONLY_POLYGONS))
        plain &= name != KEYPOINTS
        others = [
            _each_object(values[row].as_py(), move, name, table["key"][row], old[row], new[row])
            for row in start + np.flatnonzero(changed & ~plain)
        ]
        texts = pc.replace_with_mask(texts, plain, _polygons(texts.filter(plain), factors[plain]))
        chunks.append(pc.replace_with_mask(texts, changed & ~plain, pa.array(others, texts.type)))
    return pa.chunked_array(chunks, values.type)


def _polygons(texts: pa.Array, scales: NDArray[np.float64]) -> pa.Array:
    """Move JSON that is all polygons without parsing it, which takes a third of the time.

    Between two commas there is one number, perhaps with brackets, and x and y take turns.
    """
    lists = pc.split_pattern(texts, ",")
    words, points = lists.flatten(), pc.list_value_length(lists).to_numpy() // 2
    numbers = pc.ascii_trim(words, "[]").cast(pa.float64()).to_numpy()
    moved = pa.array((numbers * scales.repeat(points, axis=0).ravel()).round(_PLACES))
    opening, closing = (
        pc.ascii_rtrim(words, "]-.0123456789"),
        pc.ascii_ltrim(words, "[-.0123456789"),
    )
    nothing, comma = (pa.scalar(text, texts.type) for text in ("", ","))
    words = pc.binary_join_element_wise(opening, moved.cast(texts.type), closing, nothing)
    return pc.binary_join(pa.ListArray.from_arrays(lists.offsets, words), comma)


def _scaled(lists: pa.ListArray, scales: NDArray[np.float64], *, is_area: bool) -> pa.ListArray:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    offsets = np.append(0, lengths.cumsum())
    row = np.repeat(np.arange(len(lists)), lengths)
    axis = (np.arange(len(row)) - offsets[row]) % 2  # x and width, then y and height
    factors = scales.prod(axis=1)[row] if is_area else scales[row, axis]
    numbers = lists.flatten().to_numpy()
    numbers = np.where(factors == 1, numbers, (numbers * factors).round(_PLACES))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), numbers, mask=lists.is_null())


def _each_object(
    text: str, move: Callable[..., Any], name: str, key: Any, old: Size, new: Size
) -> str:
    """Move a JSON list that has an item, or null, for each box."""
    try:
        moved = [item and move(item, old, new) for item in json.loads(text)]
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise UsageError(
            f"The {name} of {key} is not in COCO's form ({error}), so it cannot follow --resize. "
            "Correct it, leave it out with --meta-columns, or leave out --resize."
        ) from None
    return json.dumps(moved, separators=(",", ":"))


def _keypoints(numbers: list[float], old: Size, new: Size) -> list[float]:
    moved = _points(numbers, 3, old, new)
    moved[2::3] = numbers[2::3]  # whether the point is visible
    return moved


def _segment(segment: Any, old: Size, new: Size) -> Any:
    if isinstance(segment, dict):
        return run_lengths.resized(segment, old, new)
    return [_points(polygon, 2, old, new) for polygon in segment]


def _points(numbers: list[float], step: int, old: Size, new: Size) -> list[float]:
    """Move points that each start with x and y, and have `step` numbers."""
    points = np.array(numbers, float).reshape(-1, step)
    points[:, :2] *= new[0] / old[0], new[1] / old[1]
    return list(points.round(_PLACES).ravel().tolist())
