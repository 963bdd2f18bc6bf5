"""Decode a JPEG strictly: any warning from libjpeg-turbo raises `DecodeFault`.

libjpeg makes up what it cannot read and only warns, so its warnings are how damage shows. It can
also decode at 1/2, 1/4 or 1/8 of the size for much less work. `check` uses that to read all of a
file's data cheaply, and `reduction_for` to give a resize a head start.
"""

from __future__ import annotations

from simplejpeg import decode_jpeg

from shardkit.images.jpeg_header import LOSSLESS_FRAME, Jpeg, header_bytes
from shardkit.images.metadata import APP14
from shardkit.images.resample import Pixels
from shardkit.images.verdicts import MAX_STORED_PIXELS

_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_NO_COLOUR_TRANSFORM = (APP14, b"Adobe\0\x64\0\0\0\0\0")


class DecodeFault(Exception):
    """libjpeg's first complaint about a file."""

    @property
    def ran_out(self) -> bool:
        """Whether the data ended before the picture did."""
        return "premature end" in str(self).lower() or "marker 0xd9 instead" in str(self)

    @property
    def is_rare_sampling(self) -> bool:
        """Whether the file was turned down unread, for a legal but rare chroma layout."""
        return "determine subsampling" in str(self)


def check(jpeg: Jpeg) -> None:
    """Read all of the compressed data while making as few pixels as possible."""
    if jpeg.channels == 4 or jpeg.frame == LOSSLESS_FRAME:
        decode(jpeg, reduction_for(jpeg, (1, 1)))
    else:
        _decode(jpeg.data, "GRAY", 1, 1)


def reduction_for(jpeg: Jpeg, size: tuple[int, int]) -> int:
    """Return by how much the decoder itself can shrink the picture and still cover `size`."""
    # A scaled decode of a lossless JPEG overruns its buffer and kills the process.
    if jpeg.frame == LOSSLESS_FRAME:
        return 1
    # The decoder's own shrinking leaves jagged edges, so it stops at 1.5 times the final size and
    # `resample` does the rest. A huge picture goes all the way, to save memory.
    margin = 1.5 if jpeg.width * jpeg.height <= MAX_STORED_PIXELS else 1
    # Scales such as 3/8 have no SIMD code, and are slower than decoding at full size.
    for factor in (8, 4, 2):
        width, height = _least_size(jpeg, factor)
        if width >= size[0] * margin and height >= size[1] * margin:
            return factor
    return 1


def decode(jpeg: Jpeg, reduction: int) -> Pixels:
    """Return the picture at 1/`reduction` of its size. Four channels come as stored."""
    return _decode(jpeg.data, _COLOUR_SPACES[jpeg.channels], *_least_size(jpeg, reduction))


def decode_ycbcr(jpeg: Jpeg, reduction: int) -> Pixels:
    """Decode a YCbCr picture and leave it so, which halves the samples to shrink and encode."""
    # simplejpeg cannot be asked for YCbCr. But given a header that says the samples are RGB
    # already, it hands them over unconverted.
    header = header_bytes([_NO_COLOUR_TRANSFORM, *jpeg.coding_segments])
    data = header + memoryview(jpeg.data)[jpeg.scan_start :]
    return _decode(data, "RGB", *_least_size(jpeg, reduction))


def _least_size(jpeg: Jpeg, reduction: int) -> tuple[int, int]:
    # Given any size, even the full one, the decoder takes the smallest scale that reaches it.
    if reduction == 1:
        return 0, 0
    return -(-jpeg.width // reduction), -(-jpeg.height // reduction)


def _decode(data: bytes, colours: str, width: int, height: int) -> Pixels:
    try:
        pixels: Pixels = decode_jpeg(data, colours, min_width=width, min_height=height, strict=True)
    except ValueError as error:
        message = str(error).rpartition("(): ")[2]
        if "Insufficient memory" in message or "Memory allocation failure" in message:
            raise MemoryError(message) from error
        raise DecodeFault(message) from error
    return pixels
