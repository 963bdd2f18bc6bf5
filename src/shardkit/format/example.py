"""tf.train.Example, written by hand so that the bytes are fixed and no TensorFlow is needed.

The image is the first feature and `meta` comes last, so a record is a head, the image and a tail.
"""

from __future__ import annotations

import json
import math
import re
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shardkit.format.annotation_columns import BYTES
from shardkit.format.keys import META_PREFIX

_FIRST, _SECOND, _THIRD = b"\x0a", b"\x12", b"\x1a"  # tags of length-delimited fields
EXACT_PREFIX = "meta_float64/"
_IMAGE_NAME = b"\x0a\x0dimage/encoded"
_VARINT = re.compile(rb"[\x80-\xff]*[\x00-\x7f]")


@lru_cache(maxsize=32_768)  # lists of tokens repeat their numbers
def _varint(number: int) -> bytes:
    if number < 0x80:
        if number >= 0:
            return bytes((number,))
        number += 1 << 64
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _field(tag: bytes, content: bytes) -> bytes:
    return tag + _varint(len(content)) + content


def _feature(name: str, kind: bytes, values: bytes) -> bytes:
    return _opening(name, kind, len(values)) + values


@lru_cache(maxsize=32_768)
def _opening(name: str, kind: bytes, size: int) -> bytes:
    """Return what precedes a feature's values: the openings of three messages."""
    head = b""
    for tag, before in ((kind, b""), (_SECOND, _field(_FIRST, name.encode())), (_FIRST, b"")):
        head = before + tag + _varint(size + len(head)) + head
    return head


def _bytes_feature(name: str, values: Sequence[bytes]) -> bytes:
    return _feature(name, _FIRST, b"".join([_field(_FIRST, value) for value in values]))


def _int_feature(name: str, values: Sequence[int]) -> bytes:
    packed = b"".join(map(_varint, values))
    return _feature(name, _THIRD, packed and _field(_FIRST, packed))


def _float_features(column: str, values: Sequence[float]) -> bytes:
    """A FloatList is 32-bit. Where that loses digits, a second feature keeps them."""
    rounded = array("f", values).tolist()
    packed = struct.pack(f"<{len(values)}f", *rounded)
    feature = _feature(META_PREFIX + column, _SECOND, packed and _field(_FIRST, packed))
    if rounded == values or all(
        a == b or math.isnan(a) for a, b in zip(rounded, values, strict=True)
    ):
        return feature
    return feature + _bytes_feature(
        EXACT_PREFIX + column, [struct.pack(f"<{len(values)}d", *values)]
    )


# The caches below make most records a few lookups and one join.


@lru_cache(maxsize=1024)
def _key_opening(size: int) -> bytes:
    feature = _bytes_feature("image/filename", [bytes(size)])
    return feature[: len(feature) - size]


@lru_cache(maxsize=4096)
def _shape(width: int, height: int, channels: int) -> bytes:
    return (
        _bytes_feature("image/format", [b"JPEG"])
        + _int_feature("image/height", [height])
        + _int_feature("image/width", [width])
        + _int_feature("image/channels", [channels])
    )


@lru_cache(maxsize=32_768)
def _class(label: int, name: str) -> bytes:
    number = _int_feature("image/class/label", [label])
    return number + _bytes_feature("image/class/text", [name.encode()])


def tail_of(
    key: bytes, width: int, height: int, channels: int, label: int, name: str, meta: bytes = b""
) -> bytes:
    """Return what follows the image in its Example."""
    return tails_of([key], [width], [height], [channels], [label], [name], [meta])[0]


def tails_of(
    keys: Sequence[bytes],
    widths: Iterable[int],
    heights: Iterable[int],
    channels: Iterable[int],
    labels: Iterable[int],
    names: Iterable[str],
    metas: Iterable[bytes],
) -> list[bytes]:
    """Like `tail_of`, for columns."""
    openings = map(_key_opening, map(len, keys))
    shapes, classes = map(_shape, widths, heights, channels), map(_class, labels, names)
    return list(map(b"".join, zip(openings, keys, shapes, classes, metas, strict=True)))


def head_of(image_bytes: int, tail_bytes: int) -> bytes:
    """Return what precedes the image: the openings of the five messages that enclose it."""
    head = b""
    for tag, before in ((_FIRST, b""), (_FIRST, b""), (_SECOND, _IMAGE_NAME), (_FIRST, b"")):
        head = before + tag + _varint(image_bytes + len(head)) + head
    return _FIRST + _varint(len(head) + image_bytes + tail_bytes) + head


def encode_meta(values: Mapping[str, Any], types: Mapping[str, str]) -> bytes:
    """Encode the columns that are not None, in the order of `values`. JSON comes as text."""
    features = []
    for column, value in values.items():
        if value is None:
            continue
        kind = types[column]
        items = value if kind.startswith("list") else [value]
        if "float" in kind:
            features.append(_float_features(column, items))
        elif "int" in kind or kind == "bool":
            features.append(_int_feature(META_PREFIX + column, items))
        elif kind == BYTES:
            features.append(_bytes_feature(META_PREFIX + column, items))
        else:
            features.append(_bytes_feature(META_PREFIX + column, [item.encode() for item in items]))
    return b"".join(features)


def encode_meta_rows(table: Any, types: Mapping[str, str]) -> list[bytes]:
    """Encode the `meta/` columns of an Arrow table, a row at a time. It has no attachments."""
    columns = [
        name.removeprefix(META_PREFIX)
        for name in table.column_names
        if name.startswith(META_PREFIX) and types[name.removeprefix(META_PREFIX)] != BYTES
    ]
    if not columns:
        return [b""] * len(table)
    # A few rows at a time, so that their Python objects use the same memory again.
    parts = table.select([META_PREFIX + column for column in columns]).to_batches(256)
    rows = (
        row for part in parts for row in zip(*(c.to_pylist() for c in part.columns), strict=True)
    )
    return [encode_meta(dict(zip(columns, row, strict=True)), types) for row in rows]


def attachment_wrapping(column: str) -> int:
    """Return about how many bytes an attachment adds to a record, besides its own."""
    return len(_bytes_feature(META_PREFIX + column, [bytes(1000)])) - 1000


def decode_meta(tail: bytes, types: Mapping[str, str]) -> dict[str, Any]:
    """Return the meta columns in the part of an Example that follows the image."""
    meta: dict[str, Any] = {}
    for entry in message_fields(tail):
        if entry.startswith(b"image/", 2):
            continue
        name, feature = message_fields(entry)
        family, _, column = name.decode().partition("/")
        if (kind := types.get(column)) is None or family + "/" not in (META_PREFIX, EXACT_PREFIX):
            continue
        (listed,) = message_fields(feature)
        items = _values(
            list(message_fields(listed)), kind, "d" if family + "/" == EXACT_PREFIX else "f"
        )
        meta[column] = items if kind.startswith("list") else items[0]
    return meta


class Contents(NamedTuple):
    """What a stored record says of itself, and where in it the image lies."""

    key: str
    label: int
    width: int
    height: int
    image_start: int
    image_end: int


# A record as `head_of` and `tails_of` write it. V stands for a varint.
_HEAD, _KEY, _NUMBERS = (
    re.compile(pattern.replace(b"V", _VARINT.pattern), re.DOTALL).match
    for pattern in (
        rb"\nV\nV\n.image/encoded\x12V\nV\n(V)",
        rb"\nV\n.image/filename\x12V\nV\n(V)",
        rb"\n.\n.image/format.{10}"
        + b"".join(
            rb"\n.\n.image/%b\x12.\x1a.\n.(V)" % name
            for name in (b"height", b"width", b"channels", b"class/label")
        ),
    )
)


def decode(data: bytes, start: int, end: int) -> Contents | None:
    """Parse the Example at `data[start:end]`. Return None if it is not one of shardkit's."""
    if not (head := _HEAD(data, start, end)):
        return None
    image_end = head.end() + _number(head[1])
    if not (key := _KEY(data, image_end, end)):
        return None
    key_end = key.end() + _number(key[1])
    if not (numbers := _NUMBERS(data, key_end, end)):
        return None
    height, width, _, label = map(_number, numbers.groups())
    name = data[key.end() : key_end].decode(errors="replace")
    return Contents(name, label, width, height, head.end(), image_end)


@lru_cache(maxsize=32_768)
def _number(varint: bytes) -> int:
    number = read_varint(varint, 0)[0]
    return number - (number >> 63 << 64)


def _values(fields: list[bytes], kind: str, float_code: str) -> list[Any]:
    if "float" in kind:
        return [value for (value,) in struct.iter_unpack("<" + float_code, b"".join(fields))]
    if "int" in kind or kind == "bool":
        numbers = map(_number, _VARINT.findall(b"".join(fields)))
        return list(map(bool, numbers) if kind == "bool" else numbers)
    if kind == BYTES:
        return fields
    return [json.loads(field) if kind == "json" else field.decode() for field in fields]


def message_fields(message: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(message):
        size, start = read_varint(message, at + 1)
        at = start + size
        yield message[start:at]


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) & 0x80:
        number |= (byte & 0x7F) << shift
        shift += 7
        at += 1
    return number | byte << shift, at + 1
