"""What a JPEG's header says, and the repairs that need no re-encoding."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from shardkit.images import markers
from shardkit.images.jpeg_metadata import Metadata, with_sound_profile
from shardkit.images.markers import Segment
from shardkit.images.verdicts import Unusable, damaged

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
    start = data.index(markers.START)
    segments, scan_start, junk = markers.header_segments(data, start)
    metadata = Metadata(segment for segment in segments if segment[0] >= markers.APP0)
    is_faulty = metadata.faulty
    if mend_profile and (sound := with_sound_profile(metadata.segments)) != metadata.segments:
        metadata, is_faulty = Metadata(sound), True
    coding = [segment for segment in segments if segment[0] < markers.APP0]
    frame, layout = _only_frame(coding)
    _, height, width, channels = _FRAME.unpack_from(layout)

    mends = ["stray bytes in header"] if junk or start else []
    if is_faulty:
        mends.append("faulty metadata")
    if frame != markers.LOSSLESS_FRAME:
        _require_tables(coding, layout)
        scan = coding[-1][1]
        if frame not in markers.PROGRESSIVE_FRAMES and not scan.endswith(_SEQUENTIAL_SCAN):
            # Some cameras write zeros here. Decoders ignore the values, but warn.
            coding[-1] = markers.SOS, scan[:-3] + _SEQUENTIAL_SCAN
            mends.append("wrong scan parameters")
    if mends:
        header = markers.header_bytes(metadata.segments + coding)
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
        is_ycbcr=channels == 3 and frame != markers.LOSSLESS_FRAME and _is_ycbcr(metadata, layout),
    )


def _only_frame(segments: list[Segment]) -> Segment:
    """Return the frame header, if there is just one and it is of a kind that can be decoded."""
    frames = [segment for segment in segments if segment[0] in markers.FRAMES]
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
    if frame > markers.LOSSLESS_FRAME and frame not in markers.ARITHMETIC_FRAMES:
        raise _unsupported(f"a coding process that decoders lack (SOF{frame & 0x0F})")
    return frame, layout


def _require_tables(segments: list[Segment], layout: bytes) -> None:
    """Check that each channel of the first scan has its quantisation table."""
    defined = set()
    for marker, payload in segments:
        at = 0
        while marker == markers.DQT and at < len(payload):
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
