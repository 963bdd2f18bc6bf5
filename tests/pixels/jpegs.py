"""Small JPEGs of every kind that the kernel takes."""

import struct

import numpy as np
import simplejpeg
from PIL import Image

from tests.support.awkward import SOF0, encode, insert, overwrite, segment

JFIF = b"\xff\xe0\x00\x10JFIF\0\1\1\0\0\1\0\1\0\0"


def scene(width, height):
    """Return noise above and slopes below, for blocks with many coefficients and with few."""
    y, x = np.mgrid[:height, :width]
    pixels = np.dstack([x * 5 + y, y * 3, (x + y) * 2]).astype(np.uint8)
    noisy = pixels[: (height + 1) // 2]
    noisy[...] = np.random.default_rng([width, height]).integers(0, 256, noisy.shape)
    return Image.fromarray(pixels)


def by_pillow(mode="RGB", **options):
    return lambda size, quality: encode(scene(*size).convert(mode), quality=quality, **options)


def by_simplejpeg(sampling):
    return lambda size, quality: simplejpeg.encode_jpeg(
        np.array(scene(*size)), quality, "RGB", sampling
    )


def regrouped(*factors):
    """For samplings that no encoder here writes, deal out the blocks of a larger JPEG anew.

    That works because its three channels share their tables.
    """

    def make(size, quality):
        faint = scene(size[0] + 32, size[1] + 32).point(lambda level: 120 + level // 16)
        jpeg = encode(faint, quality=max(quality, 90), keep_rgb=True)
        frame, _ = segment(jpeg, SOF0)
        jpeg = overwrite(jpeg, frame + 5, struct.pack(">HH", *size[::-1]))
        for channel, factor in enumerate(factors):
            jpeg = overwrite(jpeg, frame + 11 + 3 * channel, bytes([factor]))
        return insert(jpeg, 2, JFIF)

    return make


KINDS = {
    "444": by_pillow(subsampling="4:4:4"),
    "422": by_pillow(subsampling="4:2:2"),
    "420": by_pillow(subsampling="4:2:0"),
    "440": by_simplejpeg("440"),
    "411": by_simplejpeg("411"),
    "thirds": regrouped(0x31, 0x11, 0x11),
    "quarters_and_halves": regrouped(0x42, 0x11, 0x11),
    "unlike_chroma": regrouped(0x22, 0x21, 0x12),
    "grey": by_pillow("L"),
    "grey_sampled_twice": by_pillow("L", subsampling="4:2:0"),
    "own_tables": by_pillow(optimize=True),
    "restarts": by_pillow(restart_marker_blocks=3),
    "progressive_444": by_pillow(progressive=True, subsampling="4:4:4"),
    "progressive_420": by_pillow(progressive=True),
    "progressive_grey": by_pillow("L", progressive=True),
    "progressive_restarts": by_pillow(progressive=True, restart_marker_blocks=5),
}
