"""Read a JPEG's header, and make the repairs that need no re-encoding.

A JPEG (ITU-T T.81, annex B) is a row of segments, each a marker, a length and a payload:

    SOI  APPn (metadata)  DQT, DHT (tables)  SOFn (the frame: size, coding)  SOS  data  EOI

SOS begins a scan, which is a pass over the picture. A baseline file usually has one scan and a
progressive file several. The header is everything before the first scan's data. `read_jpeg` returns
its facts as a `Jpeg`, and puts a new header before the same data if the old one was faulty.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from shardkit.images.metadata import APP0, Metadata, Segment, with_sound_profile
from shardkit.images.verdicts import Unusable, damaged, truncated

START = b"\xff\xd8"
END = b"\xff\xd9"

SOI, EOI, SOS, DQT, DHT = 0xD8, 0xD9, 0xDA, 0xDB, 0xC4
FRAMES = frozenset(range(0xC0, 0xD0)) - {DHT, 0xC8, 0xCC}
ARITHMETIC_FRAMES = frozenset({0xC9, 0xCA})
PROGRESSIVE_FRAMES = frozenset({0xC2, 0xCA})
LOSSLESS_FRAME = 0xC3

# Stuffed zeros, fill bytes, restart markers and reserved codes begin no segment.
_NEXT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
# Far above any real file (an XMP depth map takes hundreds); it bounds the time spent on junk.
MAX_SEGMENTS = 100_000

_SEQUENTIAL_SCAN = b"\x00\x3f\x00"
_FRAME = struct.Struct(">BHHB")


@dataclass(slots=True, kw_only=True)
class Jpeg:
    """A JPEG file and the facts in its header. `data` has the repairs listed in `mends`."""

    data: bytes
    mends: list[str]
    coding_segments: list[Segment]
    """The header without its metadata."""
    scan_start: int
    metadata: Metadata
    frame: int
    width: int
    height: int
    channels: int
    is_420: bool
    is_ycbcr: bool


def read_jpeg(data: bytes, *, mend_profile: bool = False) -> Jpeg:
    """Parse and mend the header of a file that has a JPEG's signature, or raise Unusable.

    Junk between segments is removed, so a decoder is sure to see the frame that was checked here.
    """
    start = data.index(START)
    segments, scan_start, junk = header_segments(data, start)
    metadata = Metadata(segment for segment in segments if segment[0] >= APP0)
    is_faulty = metadata.faulty
    if mend_profile and (sound := with_sound_profile(metadata.segments)) != metadata.segments:
        metadata, is_faulty = Metadata(sound), True
    coding = [segment for segment in segments if segment[0] < APP0]
    frame, layout = _only_frame(coding)
    _, height, width, channels = _FRAME.unpack_from(layout)

    mends = ["stray bytes in header"] if junk or start else []
    if is_faulty:
        mends.append("faulty metadata")
    if frame != LOSSLESS_FRAME:
        _require_tables(coding, layout)
        scan = coding[-1][1]
        if frame not in PROGRESSIVE_FRAMES and not scan.endswith(_SEQUENTIAL_SCAN):
            # Some cameras write zeros here. Decoders ignore the values, but warn.
            coding[-1] = SOS, scan[:-3] + _SEQUENTIAL_SCAN
            mends.append("wrong scan parameters")
    if mends:
        header = header_bytes(metadata.segments + coding)
        data, scan_start = header + data[scan_start:], len(header)
    return Jpeg(
        data=data,
        mends=mends,
        coding_segments=coding,
        scan_start=scan_start,
        metadata=metadata,
        frame=frame,
        width=width,
        height=height,
        channels=channels,
        is_420=layout[7::3] == b"\x22\x11\x11",
        is_ycbcr=channels == 3 and frame != LOSSLESS_FRAME and _is_ycbcr(metadata, layout),
    )


def header_segments(data: bytes, offset: int = 0) -> tuple[list[Segment], int, bool]:
    """Return the segments up to the first scan, where its data starts, and if junk lay between."""
    segments: list[Segment] = []
    at, junk = offset + len(START), False
    while match := _NEXT_MARKER.search(data, at):
        start = match.start()
        if start != at and data.count(0xFF, at, start) != start - at:
            junk = True
        marker = data[start + 1]
        if marker in (SOI, EOI) or len(segments) > MAX_SEGMENTS:
            raise damaged("The JPEG header does not lead to a picture")
        if start + 4 > len(data):
            break
        at = start + 2 + (data[start + 2] << 8 | data[start + 3])
        if at > len(data):
            break
        if at < start + 4:
            junk = True
            at = start + 4
            continue
        segments.append((marker, data[start + 4 : at]))
        if marker == SOS:
            return segments, at, junk
    raise truncated("The file ends inside the JPEG header")


def segment_bytes(marker: int, payload: bytes) -> bytes:
    return bytes((0xFF, marker)) + (len(payload) + 2).to_bytes(2, "big") + payload


def header_bytes(segments: Iterable[Segment]) -> bytes:
    return START + b"".join(segment_bytes(*segment) for segment in segments)


def has_every_scan(data: bytes) -> bool:
    """Say whether the scans give each channel in full. A decoder does not notice missing ones."""
    missing: set[tuple[int, int]] = set()
    at, progressive = len(START), False
    while (match := _NEXT_MARKER.search(data, at)) and match[0] not in (START, END):
        marker, start = match[0][1], match.end()
        at = start + int.from_bytes(data[start : start + 2], "big")
        payload = data[start + 2 : at]
        if marker in FRAMES:
            progressive = marker in PROGRESSIVE_FRAMES
            missing = {(channel, term) for channel in payload[6::3] for term in range(64)}
        elif marker == SOS and len(payload) >= 6:
            first, last, bits = payload[-3:] if progressive else (0, 63, 0)
            if bits & 0x0F == 0:
                terms = range(first, last + 1)
                missing -= {(channel, term) for channel in payload[1:-3:2] for term in terms}
            if not missing:
                return True
    return False


def _only_frame(segments: list[Segment]) -> Segment:
    """Return the frame header, if there is just one and it is of a kind that can be decoded."""
    frames = [segment for segment in segments if segment[0] in FRAMES]
    if len(frames) != 1:
        raise damaged("The JPEG header does not give the picture's size exactly once")
    frame, layout = frames[0]
    if len(layout) < 6 or len(layout) != 6 + 3 * layout[5]:
        raise damaged("The JPEG frame header is malformed")
    bits, height, width, channels = _FRAME.unpack_from(layout)
    if not width or not height:
        raise damaged(f"The JPEG header gives a size of {width} x {height}")
    if bits != 8:
        raise _unsupported(f"{bits} bits a sample")
    if channels not in (1, 3, 4):
        raise _unsupported(f"{channels} channels")
    if frame > LOSSLESS_FRAME and frame not in ARITHMETIC_FRAMES:
        raise _unsupported(f"a coding process that decoders lack (SOF{frame & 0x0F})")
    return frame, layout


def _require_tables(segments: list[Segment], layout: bytes) -> None:
    """Check that each channel of the first scan has its quantisation table."""
    defined = set()
    for marker, payload in segments:
        at = 0
        while marker == DQT and at < len(payload):
            defined.add(payload[at] & 0x0F)
            at += 129 if payload[at] >> 4 else 65
    scanned = segments[-1][1][1:-3:2]
    if not scanned:
        raise damaged("The JPEG scan header is malformed")
    for channel, table in zip(layout[6::3], layout[8::3], strict=True):
        if channel in scanned and table not in defined:
            raise damaged("The JPEG header lacks a quantisation table")


def _is_ycbcr(metadata: Metadata, layout: bytes) -> bool:
    """Say whether libjpeg is sure to take three channels for YCbCr."""
    if metadata.has_jfif:
        return True
    if metadata.adobe_transform is not None:
        return metadata.adobe_transform == 1
    return layout[6::3] == b"\x01\x02\x03"


def _unsupported(feature: str) -> Unusable:
    return Unusable("unsupported", f"The JPEG has {feature}. Save it as an ordinary 8-bit JPEG.")
