"""Decide from its bytes alone whether an image is kept, converted or skipped."""

from shardkit.images.codecs import codec_versions, require_heic
from shardkit.images.judging import judge
from shardkit.images.rules import DEFAULT_MAX_BYTES, DEFAULT_MAX_PIXELS, ImageRules
from shardkit.images.verdicts import Accepted, Skipped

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
