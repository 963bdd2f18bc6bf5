"""Decide from its bytes alone whether an image is kept, converted or skipped. No I/O.

    judging        `judge`: the fast path for ordinary JPEGs, and which format the rest are
    verdicts       the rules that go in and the verdicts that come out
    jpeg           keep, mend, re-encode or skip a JPEG; uses jpeg_header, metadata and libjpeg
    other_formats  decode PNG and the rest; uses pillow
    encoding       decoded pixels to the stored JPEG; uses resample

A new format needs a signature in `judging`, and its depth and frames told in `other_formats`.
"""

from shardkit.images.judging import codec_versions, judge, require_heic
from shardkit.images.verdicts import (
    DEFAULT_MAX_BYTES,
    DEFAULT_MAX_PIXELS,
    Accepted,
    ImageRules,
    Skipped,
)

__all__ = [
    "DEFAULT_MAX_BYTES",
    "DEFAULT_MAX_PIXELS",
    "Accepted",
    "ImageRules",
    "Skipped",
    "codec_versions",
    "judge",
    "require_heic",
]
