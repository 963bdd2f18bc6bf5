"""What describes an image besides its label: boxes, captions and side files such as masks.

    coco        COCO JSON files as a source; uses coco_file and coco_columns
    side_files  --attach: finds each image's file in another folder
    resizing    moves boxes to where they lie in the stored image; uses run_lengths

The last two work on the inventory of any source, so a repack keeps the same promises as the first
pack. `format/annotation_columns.py` names the columns; `writing/annotating.py` checks the pixels.
"""

from __future__ import annotations

from collections.abc import Mapping

from shardkit.format.annotation_columns import attachments, has_frame
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory


def annotated(
    found: Inventory, root: str, options: PackOptions, known_meta: Mapping[str, str]
) -> Inventory:
    """Add the side files to a source's images, and fit its boxes to the images as stored."""
    if options.attach or attachments(found.meta) or attachments(known_meta):
        from shardkit.sources.annotations import side_files

        side_files.attach(found, root, options, known_meta)
    if has_frame({**known_meta, **found.meta}):
        from shardkit.sources.annotations import resizing

        resizing.follow(found, options)
    return found
