"""A JPEG's application segments: what they say, and which would upset libjpeg or Pillow."""

from __future__ import annotations

from collections.abc import Iterable

from shardkit.images import exif
from shardkit.images.markers import APP0, APP1, APP2, APP13, APP14, Segment

ICC_PREFIX = b"ICC_PROFILE\0"

_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_MPO_PREFIX = b"MPF\0"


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
        tag, sound = exif.read_exif(b"".join(self._exif_parts))
        self.orientation = exif.known_orientation(self._xmp_orientation if tag is None else tag)
        # On opening a file, Pillow parses EXIF only to find a density that JFIF did not give.
        if not sound and not self._has_density:
            self.faulty = True
            self.segments = [item for item in self.segments if not _is_exif(*item)]
            self.segments.append((APP1, exif.exif_with(self.orientation)))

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
            if payload[5] != 1:
                return payload[:5] + b"\x01\x01" + payload[7:]
        elif _is_exif(marker, payload):
            self._exif_parts.append(payload[len(exif.EXIF_PREFIX) :])
        elif marker == APP1 and payload.startswith(_XMP_PREFIX):
            self._xmp_orientation = exif.xmp_orientation(payload)
        elif _is_profile(marker, payload):
            if len(payload) < len(ICC_PREFIX) + 2:
                return None
            self._profile_parts.append(payload[len(ICC_PREFIX) :])
        elif marker == APP2 and payload.startswith(_MPO_PREFIX):
            if not exif.is_sound_mpo_index(payload[len(_MPO_PREFIX) :]):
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
    return marker == APP1 and payload.startswith(exif.EXIF_PREFIX)
