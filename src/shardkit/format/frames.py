"""TFRecord frames: a length, its checksum, the payload, its checksum."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

from google_crc32c import extend
from google_crc32c import value as crc32c

from shardkit.format.example import Contents, decode, head_of

HEADER_BYTES = 12
FOOTER_BYTES = 4

_LENGTH = struct.Struct("<Q").pack
_CHECKSUM = struct.Struct("<I").pack


class Framed(NamedTuple):
    """Consecutive records. Each list has an item for each."""

    data: bytes
    image_starts: list[int]  # in its frame
    crcs: list[int]  # of the file, up to the end of its frame


def masked(crc: int) -> bytes:
    """Return a CRC32C in the rotated and offset form that TFRecord stores."""
    return _CHECKSUM(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(payload_bytes: int) -> bytes:
    length = _LENGTH(payload_bytes)
    return length + masked(crc32c(length))


def enclose(images: Sequence[bytes], tails: Sequence[bytes], crc: int) -> Framed:
    """Frame one or more images with their tails, to follow bytes whose CRC32C is `crc`.

    Each step maps over a column, which costs small images less than a loop over records.
    """
    openings, seeds = zip(*map(_opening, map(len, images), map(len, tails)), strict=True)
    footers = map(masked, map(extend, map(extend, seeds, images), tails))
    pieces = list(chain.from_iterable(zip(openings, images, tails, footers, strict=True)))
    crcs = list(accumulate(pieces, extend, initial=crc))
    return Framed(b"".join(pieces), list(map(len, openings)), crcs[4::4])


def is_intact(frame: bytes) -> bool:
    """Whether these bytes are one whole frame whose payload matches its checksum."""
    payload = frame[HEADER_BYTES:-FOOTER_BYTES]
    return frame.startswith(_LENGTH(len(payload))) and frame.endswith(masked(crc32c(payload)))


def contents_of(frame: bytes) -> Contents | None:
    """Parse a frame whose checksums match. The image is `frame[image_start:image_end]`."""
    return decode(frame, HEADER_BYTES, len(frame) - FOOTER_BYTES)


@lru_cache(maxsize=32_768)  # small images, where this would cost most, repeat their sizes
def _opening(image_bytes: int, tail_bytes: int) -> tuple[bytes, int]:
    """Return what precedes the image in its frame, and the CRC32C of the payload so far."""
    head = head_of(image_bytes, tail_bytes)
    return header(len(head) + image_bytes + tail_bytes) + head, crc32c(head)
