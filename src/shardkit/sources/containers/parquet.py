"""Parquet with the images in a column: plain bytes, or Hugging Face's struct of bytes and path."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.format.index import open_parquet
from shardkit.sources.containers.fields import FILE_NAME, record_member
from shardkit.sources.containers.members import Member, Reading
from shardkit.sources.containers.streams import damaged, open_container
from shardkit.text import some

_USUAL = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes", "image_data", "content")
_BATCH_ROWS = 64  # few, since each may be a large photo


def members(location: str, reading: Reading) -> Iterator[Member]:
    with _opened(location, reading) as file:
        if not (image := _image_column(file, location, reading)):
            raise UsageError(
                f"{location} has no column of images, though the first file has. Leave it out."
            )
        schema, number = file.schema_arrow, 0
        others = [field.name for field in schema if not _holds_bytes(field.type)]
        unread = [name for name in schema.names if name not in (image, *others)]
        for batch in file.iter_batches(_BATCH_ROWS, columns=[image, *others], use_threads=False):
            images, fields = batch[image], batch.select(others)
            if pa.types.is_struct(images.type):
                if images.type.get_field_index("path") >= 0 and FILE_NAME not in others:
                    fields = fields.append_column(FILE_NAME, pc.struct_field(images, "path"))
                images = pc.struct_field(images, "bytes")
            rows = fields.to_pylist() or [{}] * len(batch)
            for data, row in zip(images.to_pylist(), rows, strict=True):
                yield record_member(str(number), data, row, unread)
                number += 1


def has_images(location: str, reading: Reading) -> bool:
    """Tell such a file from a list of paths. The reader of lists explains a damaged one."""
    with open_container(location, reading.access) as file, suppress(pa.ArrowException, OSError):
        return _image_column(open_parquet(file), location, reading) is not None
    return False


def class_names(location: str, reading: Reading) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column, from what Hugging Face adds to the schema."""
    with _opened(location, reading) as file:
        metadata = file.schema_arrow.metadata or {}
    found = {}
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if item.get("_type") == "ClassLabel" and item.get("names"):
                found[column] = list(map(str, item["names"]))
    return found


@contextmanager
def _opened(location: str, reading: Reading) -> Iterator[Any]:
    with open_container(location, reading.access) as file:
        try:
            # With a buffer, Arrow reads a page at a time and not a whole row group.
            yield open_parquet(file, buffer_size=1 << 20, page_checksum_verification=True)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the disk failed, and not the format
                raise
            raise damaged(location, str(error).strip().rstrip(".")) from None


def _image_column(file: Any, location: str, reading: Reading) -> str | None:
    schema = file.schema_arrow
    plain = [field.name for field in schema if _is_bytes(field.type)]
    structs = [
        field.name
        for field in schema
        if pa.types.is_struct(field.type)
        and any(child.name == "bytes" and _is_bytes(child.type) for child in field.type)
    ]
    if given := reading.image_column:
        if given not in (*plain, *structs):
            raise UsageError(
                f"--image-column: {location} has no column {given!r} of bytes. Those that it has: "
                f"{some(map(repr, plain + structs), 20) or 'none'}."
            )
        return given
    found = [name for name in structs if not _is_empty(file, f"{name}.bytes")]
    found += [name for name in plain if name.lower() in _USUAL and not _is_empty(file, name)]
    if len(found) > 1 and "image" not in found:
        raise UsageError(
            f"More than one column of {location} could hold the images: "
            f"{some(map(repr, found), 20)}. Choose one with --image-column."
        )
    return "image" if "image" in found else next(iter(found), None)


def _is_bytes(arrow: pa.DataType) -> bool:
    return arrow in (pa.binary(), pa.large_binary(), pa.binary_view())


def _holds_bytes(arrow: pa.DataType) -> bool:
    if not arrow.num_fields:
        return "binary" in str(arrow)
    return any(_holds_bytes(arrow.field(n).type) for n in range(arrow.num_fields))


def _is_empty(file: Any, path: str) -> bool:
    """Tell whether a column has only nulls, as when Hugging Face stores just the paths."""
    metadata = file.metadata
    position = [file.schema.column(n).path for n in range(metadata.num_columns)].index(path)
    chunks = (metadata.row_group(n).column(position) for n in range(metadata.num_row_groups))
    return bool(metadata.num_rows) and all(
        chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values for chunk in chunks
    )
