"""TFRecords of tf.train.Example as other tools write them, plain or gzipped."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google_crc32c import value as crc32c

from shardkit.errors import NotFound, ShardkitError, UsageError
from shardkit.format import frames
from shardkit.format.example import read_varint
from shardkit.sources.containers.fields import record_member
from shardkit.sources.containers.members import Member, Reading
from shardkit.sources.containers.streams import (
    Window,
    damaged,
    inflated,
    is_compressed,
    open_container,
    starts_frame,
)
from shardkit.storage import open_file
from shardkit.text import format_size, some

MAX_RECORD_BYTES = 2**31  # no protocol buffer is larger

_USUAL = ("image/encoded", "image", "image_raw", "image_bytes", "img", "img_raw", "encoded")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
_MAX_TEXT_BYTES = 1 << 20
_BYTES, _FLOATS = 1, 2  # the fields of a Feature; the third has integers

Spans = list[tuple[int, int]]


def members(location: str, reading: Reading) -> Iterator[Member]:
    with open_container(location, reading.access) as file:
        stream = Window(file).buffered()
        if not is_compressed(stream.peek(16)):
            yield from _records(stream, location, reading, in_place=True)
        else:
            with inflated(stream, location) as content:
                yield from _records(content, location, reading, in_place=False)


def class_names(location: str, reading: Reading, feature: str) -> list[str] | None:
    """Return a feature's class names from the file that TFDS keeps beside the records."""
    store = open_file(location, reading.access)[0]
    # TFDS spells a slash in a feature's name as a dot, and a step into a nested one as a dash.
    for name in dict.fromkeys(feature.replace("/", mark) for mark in ".-"):
        with suppress(NotFound):
            lines = store.read(f"{name}.labels.txt").decode(errors="replace").split("\n")
            return [line.strip() for line in lines if line.strip()]
    return None


def _records(stream: Any, location: str, reading: Reading, *, in_place: bool) -> Iterator[Member]:
    position = number = 0
    image = reading.image_column
    while header := stream.read(frames.HEADER_BYTES):
        if not starts_frame(header):
            raise damaged(location, f"no TFRecord starts at byte {position:,}")
        if (size := int.from_bytes(header[:8], "little")) > MAX_RECORD_BYTES:
            raise damaged(location, f"record {number:,} claims to have {format_size(size)}")
        payload = stream.read(size)
        if stream.read(frames.FOOTER_BYTES) != frames.masked(crc32c(payload)):
            raise damaged(location, f"record {number:,} is incomplete or fails its checksum")
        try:
            texts, numbers = _features(payload)
        except (IndexError, ValueError, struct.error):
            raise ShardkitError(
                f"Record {number:,} of {location} is no tf.train.Example. Read the records in "
                "Python, and give shardkit.pack rows that have the images as bytes."
            ) from None
        if not number:
            image = _image_feature(payload, texts, numbers, location, image)
        fields, unread = _fields(payload, texts, skip=image)
        start, end = spans[0] if len(spans := texts.get(str(image), [])) == 1 else (0, 0)
        member = record_member(str(number), payload[start:end] or None, fields | numbers, unread)
        position += frames.HEADER_BYTES
        yield member._replace(start=position + start) if in_place else member
        position += size + frames.FOOTER_BYTES
        number += 1


def _image_feature(
    payload: bytes, texts: dict[str, Spans], numbers: Any, location: str, given: str | None
) -> str:
    if given:
        found = [given] if given in texts else []
    else:
        found = [name for name in _USUAL if name in texts][:1] or [
            name for name, spans in texts.items() if payload.startswith(_SIGNATURES, spans[0][0])
        ]
    if len(found) != 1:
        raise UsageError(
            f"{f'There are no bytes named {given!r}' if given else 'Cannot tell the image'} among "
            f"the features of {location}: {some(map(repr, sorted({*texts, *numbers})), 30)}. Name "
            "the one that holds an encoded image with --image-column."
        )
    return found[0]


def _fields(
    payload: bytes, texts: dict[str, Spans], skip: str | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the features that are text, and the names of those that are other bytes."""
    fields, unread = {}, []
    for name, spans in texts.items():
        if name == skip:
            continue
        try:
            if spans[-1][1] - spans[0][0] > _MAX_TEXT_BYTES:
                raise ValueError
            fields[name] = [payload[start:end].decode() for start, end in spans]
        except ValueError:
            unread.append(name)
    return fields, unread


def _features(data: bytes) -> tuple[dict[str, Spans], dict[str, list[Any]]]:
    """Return where the values of each feature of bytes lie, and the values of the others.

    Protocol buffers' own parser would not say where, and images are to be read in place.
    """
    texts: dict[str, Spans] = {}
    numbers: dict[str, list[Any]] = {}
    for number, *features in _message(data, 0, len(data)):
        if number != 1:  # a SequenceExample has a second field
            raise ValueError
        for _, *entry in _message(data, *features):
            parts = {field: (start, end) for field, start, end in _message(data, *entry)}
            name = data[slice(*parts.get(1, (0, 0)))].decode()
            for kind, *listed in _message(data, *parts.get(2, (0, 0))):
                spans = [(start, end) for _, start, end in _message(data, *listed)]
                if kind == _BYTES and spans:
                    texts[name] = spans
                elif packed := b"".join([data[start:end] for start, end in spans]):
                    numbers[name] = _floats(packed) if kind == _FLOATS else _integers(packed)
    return texts, numbers


def _message(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield each field's number, and where its value starts and ends."""
    while at < end:
        tag, start = data[at], at + 1
        if tag & 7 == 2:  # with a length
            size, start = read_varint(data, start)
            at = start + size
        elif tag & 7 in (0, 5):  # a single integer or float, from a writer that does not pack them
            at = start + 4 if tag & 7 else read_varint(data, start)[1]
        else:
            raise ValueError
        if at > end:
            raise ValueError
        yield tag >> 3, start, at


def _floats(packed: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(packed) // 4}f", packed))


def _integers(packed: bytes) -> list[int]:
    at, numbers = 0, []
    while at < len(packed):
        number, at = read_varint(packed, at)
        numbers.append(number - (number >> 63 << 64))
    return numbers
