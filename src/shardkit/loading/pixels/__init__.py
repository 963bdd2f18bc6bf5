"""From JPEG bytes to the pixels that a model takes: decode, crop, resize, mirror, normalise."""

from shardkit.loading.pixels.decode import decode_into, decode_whole, why_slow
from shardkit.loading.pixels.target import Target

__all__ = ["Target", "decode_into", "decode_whole", "why_slow"]
