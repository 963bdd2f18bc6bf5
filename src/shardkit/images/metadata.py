"""Read the metadata that changes how a picture looks, and mend what upsets decoders.

Only the orientation (EXIF, or else XMP), the ICC colour profile, and the JFIF and Adobe segments
that tell the colour space matter here. `Metadata` reads them from a JPEG's application segments,
and corrects or drops a segment on which libjpeg or Pillow would warn or fail. The second half of
this file parses the TIFF structure inside EXIF and MPO segments, so that JPEGs need no Pillow.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

Segment = tuple[int, bytes]
"""A marker's code and its payload."""

APP0, APP1, APP2, APP13, APP14 = 0xE0, 0xE1, 0xE2, 0xED, 0xEE
ICC_PREFIX = b"ICC_PROFILE\0"

_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_MPO_PREFIX = b"MPF\0"
EXIF_PREFIX = b"Exif\0\0"
ORIENTATION_TAG = 0x0112

# How a TIFF structure begins. Only the first two are standard, but Pillow takes all five.
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">", b"II\0*": "<", b"MM*\0": ">", b"MM\0+": ">"}
_SHORT, _LONG, _UNDEFINED = 3, 4, 7
_STRINGS = (1, 2, _UNDEFINED)
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
_RESOLUTION_TAGS = (0x011A, 0x0128)
_MP_COUNT_TAG, _MP_ENTRIES_TAG, _MP_ENTRY_BYTES = 0xB001, 0xB002, 16
_WANTED_TAGS = frozenset({ORIENTATION_TAG, *_RESOLUTION_TAGS, _MP_COUNT_TAG, _MP_ENTRIES_TAG})
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


class Metadata:
    """Reads application segments. Only what makes a decoder warn or refuse counts as a fault."""

    orientation = 1
    has_jfif = False
    adobe_transform: int | None = None
    faulty = False
    _has_density = False
    _xmp_orientation: int | None = None

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.segments: list[Segment] = []
        """The segments without their faults."""
        self._exif_parts: list[bytes] = []
        self._profile_parts: list[bytes] = []
        for marker, payload in segments:
            mended = self._read(marker, payload)
            if mended is not payload:
                self.faulty = True
            if mended is not None:
                self.segments.append((marker, mended))
        tag, sound = read_exif(b"".join(self._exif_parts))
        self.orientation = known_orientation(self._xmp_orientation if tag is None else tag)
        # Broken EXIF is harmless if JFIF gives the density: only otherwise does Pillow parse it.
        if not sound and not self._has_density:
            self.faulty = True
            self.segments = [item for item in self.segments if not _is_exif(*item)]
            self.segments.append((APP1, exif_with(self.orientation)))

    @property
    def profile(self) -> bytes:
        """The ICC profile, or nothing. Each part begins with its number and the total."""
        return b"".join(part[2:] for part in sorted(self._profile_parts))

    def _read(self, marker: int, payload: bytes) -> bytes | None:
        """Take in one segment. Return what its payload should be, or None to drop it."""
        if marker == APP0 and payload.startswith(b"JFIF"):
            if len(payload) < 7:
                return None
            self.has_jfif |= len(payload) >= 14 and payload[4] == 0
            self._has_density |= len(payload) >= 12 and payload[7] in (1, 2)
            if payload[5] != 1:  # libjpeg warns of any major version but 1
                return payload[:5] + b"\x01\x01" + payload[7:]
        elif _is_exif(marker, payload):
            self._exif_parts.append(payload[len(EXIF_PREFIX) :])
        elif marker == APP1 and payload.startswith(_XMP_PREFIX):
            self._xmp_orientation = xmp_orientation(payload)
        elif _is_profile(marker, payload):
            if len(payload) < len(ICC_PREFIX) + 2:
                return None
            self._profile_parts.append(payload[len(ICC_PREFIX) :])
        elif marker == APP2 and payload.startswith(_MPO_PREFIX):
            if not is_sound_mpo_index(payload[len(_MPO_PREFIX) :]):
                return None
        elif marker == APP13 and payload[-6:-2] == b"8BIM":
            return None  # Its last Photoshop resource is cut off before the name.
        elif marker == APP14 and payload.startswith(b"Adobe"):
            if len(payload) < 7:
                return None
            if len(payload) >= 12:
                self.adobe_transform = payload[11]
        return payload


def with_sound_profile(segments: list[Segment]) -> list[Segment]:
    """Return the segments with their ICC chunks numbered 1 to n, or dropped if some are missing."""
    chunks = [payload[len(ICC_PREFIX) :] for m, payload in segments if _is_profile(m, payload)]
    others = [segment for segment in segments if not _is_profile(*segment)]
    numbers = sorted(tuple(chunk[:2]) for chunk in chunks)
    are_numbered = numbers == [(n + 1, len(chunks)) for n in range(len(chunks))]
    if not chunks or (are_numbered and any(chunk[2:] for chunk in chunks)):
        return segments
    # A chunk that is there twice counts once. Chunks with one number stay in the file's order.
    parts = [chunk[2:] for chunk in sorted(dict.fromkeys(chunks), key=lambda chunk: chunk[0])]
    profile = b"".join(parts)
    # A profile begins with its own length, which shows whether all of it is here.
    if not profile or int.from_bytes(profile[:4]) != len(profile) or len(parts) > 255:
        return others
    return others + [
        (APP2, ICC_PREFIX + bytes((number, len(parts))) + part)
        for number, part in enumerate(parts, 1)
    ]


def _is_profile(marker: int, payload: bytes) -> bool:
    return marker == APP2 and payload.startswith(ICC_PREFIX)


def _is_exif(marker: int, payload: bytes) -> bool:
    return marker == APP1 and payload.startswith(EXIF_PREFIX)


class _Directory(NamedTuple):
    """The first directory of a TIFF structure, which both EXIF and the MPO index are."""

    fields: dict[int, tuple[int, int, int]]
    """For each tag of interest: its type, its count of values, and the integer or offset."""
    whole: bool


def read_exif(tiff: bytes) -> tuple[int | None, bool]:
    """Return the orientation tag, if any, and whether Pillow reads the block without a warning."""
    tiff = tiff.removeprefix(EXIF_PREFIX)  # Some programs write it twice.
    directory = _first_directory(tiff)
    if directory is None:
        # Pillow ignores a block that does not even begin as TIFF.
        return None, len(tiff) < 8 or tiff[:4] not in _BYTE_ORDERS
    fields, sound = directory
    for kind, count, _ in (fields[tag] for tag in _RESOLUTION_TAGS if tag in fields):
        # Pillow warns of several numbers here, and trips over a text too short to be a fraction.
        sound &= count > 2 if kind in _STRINGS else count == 1
    kind, count, orientation = fields.get(ORIENTATION_TAG, (0, 0, None))
    return orientation if count == 1 and kind in (_SHORT, _LONG) else None, sound


def is_sound_mpo_index(tiff: bytes) -> bool:
    directory = _first_directory(tiff)
    if directory is None or not directory.whole:
        return False
    fields = directory.fields
    if _MP_COUNT_TAG not in fields or _MP_ENTRIES_TAG not in fields:
        return False
    count_kind, counts, pictures = fields[_MP_COUNT_TAG]
    entries_kind, length, start = fields[_MP_ENTRIES_TAG]
    if (count_kind, counts, entries_kind) != (_LONG, 1, _UNDEFINED):
        return False
    if not 0 < pictures * _MP_ENTRY_BYTES <= length:
        return False
    # Each entry begins with 32 bits of attributes, of which bits 24 to 26 are 0 for JPEG.
    top_bytes = tiff[start + (3 if tiff.startswith(b"II") else 0) :: _MP_ENTRY_BYTES]
    return not any(byte & 7 for byte in top_bytes[:pictures])


def xmp_orientation(xmp: bytes) -> int | None:
    match = _XMP_ORIENTATION.search(xmp)
    return int(match[1]) if match else None


def known_orientation(tag: object) -> int:
    """Return the tag if it is one of the eight orientations, and otherwise 1 (upright)."""
    return tag if isinstance(tag, int) and 1 <= tag <= 8 else 1


def exif_with(orientation: int) -> bytes:
    """Return an EXIF block that holds nothing but the orientation."""
    directory = struct.pack(">HHHIHxxI", 1, ORIENTATION_TAG, _SHORT, 1, orientation, 0)
    return EXIF_PREFIX + b"MM\0*\0\0\0\x08" + directory


def _first_directory(tiff: bytes) -> _Directory | None:
    order = _BYTE_ORDERS.get(tiff[:4])
    if order is None:
        return None
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (length,) = struct.unpack_from(order + "H", tiff, start)
    except struct.error:
        return None
    start += 2
    whole = start + 12 * length + 4 <= len(tiff)
    table = tiff[start : start + 12 * min(length, (len(tiff) - start) // 12)]
    fields: dict[int, tuple[int, int, int]] = {}
    for tag, kind, count, value in struct.iter_unpack(order + "HHII", table):
        size = count * _TYPE_BYTES.get(kind, 0)
        if size > 4 and value + size > len(tiff):
            whole = False
        if tag in _WANTED_TAGS and size:
            if kind == _SHORT:
                value = value & 0xFFFF if order == "<" else value >> 16
            fields.setdefault(tag, (kind, count, value))
    return _Directory(fields, whole)
