"""Turn decoded pixels into the baseline JPEG that is stored: shrink, turn upright, encode.

Every image that is re-encoded ends here, as a `Picture`, whatever its format was. `repair` must be
able to make the same bytes years later, so tests/images/test_pinned_bytes.py pins the output.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from simplejpeg import encode_jpeg, encode_jpeg_yuv_planes

from shardkit.images.jpeg_header import segment_bytes
from shardkit.images.metadata import APP1, APP2, ICC_PREFIX, exif_with
from shardkit.images.resample import Pixels, Plane, shrink
from shardkit.images.verdicts import Accepted, ImageRules, Reshaped

_JFIF_END = 20
_MAX_PROFILE_BYTES = 0xFFFF - 2 - len(ICC_PREFIX) - 2
_PROFILE_SPACES = {1: b"GRAY", 3: b"RGB "}


@dataclass(frozen=True, slots=True)
class Picture:
    """A decoded image as its file stores it, which is not always upright."""

    pixels: Pixels
    size: tuple[int, int]
    """Width and height in the file. A scaled JPEG decode gives fewer pixels than that."""
    orientation: int
    profile: bytes
    is_420: bool = False
    """Whether the file has chroma at half size, so that storing it so loses nothing more."""
    is_ycbcr: bool = False
    """Whether three channels are YCbCr and not RGB. Only for a picture to shrink, unturned."""


def encode(
    picture: Picture, size: tuple[int, int], rules: ImageRules, notes: list[str]
) -> Accepted:
    """Shrink to `size`, turn as the rules say, and encode. The steps taken are added to `notes`.

    Of the metadata, only what changes the look survives: the profile and an unapplied orientation.
    """
    steps, segments = [], b""
    turns = picture.orientation != 1 and rules.orientation == "upright"
    if turns:
        steps.append("turned upright")
    elif picture.orientation != 1:
        segments = segment_bytes(APP1, exif_with(picture.orientation))
    resized = size != picture.size
    if resized:
        steps.append("resized" if min(size) == rules.resize else "shrunk to fit decoders")

    pixels, (width, height) = picture.pixels, size
    channels = pixels.shape[2]
    if picture.is_ycbcr:
        data = _encode_planes(_shrink(picture, size), rules.quality)
    else:
        if pixels.shape[:2] != (height, width):
            pixels = np.dstack(_shrink(picture, size))
        if turns:
            pixels = turn(pixels, picture.orientation)
            height, width, _ = pixels.shape
        data = _encode_pixels(pixels, rules.quality, subsample=resized or picture.is_420)
    segments += _profile_segment(picture.profile, channels)
    data = data[:_JFIF_END] + segments + data[_JFIF_END:]
    whole = (
        (picture.size[1], picture.size[0]) if turns and picture.orientation > 4 else picture.size
    )
    reshaped = Reshaped(whole, turns, whole != picture.size) if turns or resized else None
    return Accepted(data, width, height, channels, ", ".join(notes + steps), reshaped)


def turn(pixels: Pixels, orientation: int) -> Pixels:
    """Return the picture as a viewer that honours this EXIF orientation shows it."""
    channels = pixels.shape[2]
    # With a whole pixel as one element, the copy below is several times faster.
    grid = pixels.view(f"V{channels}")[:, :, 0]
    if orientation in (2, 3, 7, 8):
        grid = grid[:, ::-1]
    if orientation in (3, 4, 6, 7):
        grid = grid[::-1]
    if orientation >= 5:
        grid = grid.T
    return grid.copy().view(np.uint8).reshape(*grid.shape, channels)


def _shrink(picture: Picture, size: tuple[int, int]) -> list[Plane]:
    height, width, _ = picture.pixels.shape
    # A scaled decode rounds its size up, so its last row and column count only in part.
    reduction = round(max(picture.size) / max(width, height))
    extent = min(width, picture.size[0] / reduction), min(height, picture.size[1] / reduction)
    return shrink(picture.pixels, size, extent, halve_chroma=picture.is_ycbcr)


def _encode_pixels(pixels: Pixels, quality: int, *, subsample: bool) -> bytes:
    if pixels.shape[2] == 1:
        return bytes(encode_jpeg(pixels, quality, "GRAY", "Gray", fastdct=False))
    return bytes(encode_jpeg(pixels, quality, "RGB", "420" if subsample else "444", fastdct=False))


def _encode_planes(planes: list[Plane], quality: int) -> bytes:
    luma, blue, red = planes
    height, width = luma.shape
    # At an odd size the encoder reads one more row and column than it is given. Put them there.
    padded = np.empty((height + 1, width + 1), np.uint8)
    padded[:-1, :-1], padded[-1, :-1] = luma, luma[-1]
    padded[:, -1] = padded[:, -2]
    return bytes(encode_jpeg_yuv_planes(padded[:-1, :-1], blue, red, quality, fastdct=False))


def _profile_segment(profile: bytes, channels: int) -> bytes:
    fits = len(profile) <= _MAX_PROFILE_BYTES and profile[16:20] == _PROFILE_SPACES[channels]
    # Viewers assume sRGB, and its usual profile would add 3 KB to every record.
    if not fits or b"sRGB IEC61966" in profile:
        return b""
    return segment_bytes(APP2, ICC_PREFIX + b"\x01\x01" + profile)
