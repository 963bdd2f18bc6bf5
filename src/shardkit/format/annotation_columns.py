"""The meta columns that describe places in an image, and those that hold an attached file.

Boxes are ordinary meta columns. What sets them apart is the column `box_frame`: the width and
height of the picture that they are measured in. Where it is present, a pack keeps it equal to the
stored image's size, or leaves the image out.

An attachment is a meta column of type `bytes`. Only a record holds the bytes. Every table, from the
inventory to the key table, has a `REFERENCE` to them in their place.
"""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

FRAME = "box_frame"
BOXES, AREAS, KEYPOINTS, SEGMENTATION = "boxes", "area", "keypoints", "segmentation"
CATEGORIES, CROWDS = "categories", "iscrowd"
MEASURED = {
    BOXES: "list<float>",  # x, y, width, height of the first box, then of the second, and so on
    AREAS: "list<float>",
    KEYPOINTS: "json",
    SEGMENTATION: "json",
}

# A column of an inventory: the size that each image must have in its file, once it is upright.
# It is empty for an image that has boxes and no frame, which must then keep its geometry.
EXPECTED_SIZE = "expected_size"

BYTES = "bytes"
REFERENCE = pa.struct(
    [
        ("path", pa.large_string()),  # under the folder that --attach gave, in the first pack
        ("size", pa.int64()),
        ("version", pa.int64()),
        # For a member of a zip, its header and data. In a repack, the image's frame in its shard.
        ("frame_offset", pa.int64()),
        ("frame_length", pa.int64()),
    ]
)

# Reasons to leave an image out. Unless --max-skipped is given, one such image stops the pack.
NO_ATTACHMENT, WRONG_SIZE, GEOMETRY = "no_attachment", "wrong_size", "geometry"
MISFITS = (NO_ATTACHMENT, WRONG_SIZE, GEOMETRY)


def attachments(meta: Mapping[str, str]) -> list[str]:
    return sorted(name for name, kind in meta.items() if kind == BYTES)


def has_frame(meta: Mapping[str, str]) -> bool:
    return meta.get(FRAME) == "list<int>"


def measured(meta: Mapping[str, str]) -> list[str]:
    """Return the columns that follow the pixels when an image is resized."""
    return [name for name, kind in MEASURED.items() if has_frame(meta) and meta.get(name) == kind]


def unfollowed(meta: Mapping[str, str], *, multi_label: bool) -> list[str]:
    """Return the columns that may describe places in an image, and that no pack adjusts."""
    if not has_frame(meta):
        return [
            n for n, kind in meta.items() if kind != BYTES and (n != "labels" or not multi_label)
        ]
    return [n for n, kind in meta.items() if kind in ("json", "list<float>") and n not in MEASURED]
