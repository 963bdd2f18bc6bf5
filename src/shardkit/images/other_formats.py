"""Convert PNG, GIF, BMP, WebP, TIFF, AVIF, Netpbm and HEIC to JPEG.

Pillow decodes them, HEIC through the optional pillow-heif. Left to itself it would drop things in
silence: every frame but the first, bits beyond eight, a failed PNG checksum. So each of those is
looked for here, and the file is skipped unless the rules say to salvage it.
"""

from __future__ import annotations

import io
import re
import struct

from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from shardkit.errors import ShardkitError, import_extra
from shardkit.images.encoding import Picture, encode, turn
from shardkit.images.metadata import ORIENTATION_TAG, known_orientation
from shardkit.images.pillow import strict_pillow, to_pixels
from shardkit.images.verdicts import (
    Accepted,
    ImageRules,
    Reason,
    Unusable,
    damaged,
    stored_size,
    too_many_pixels,
    truncated,
)

_NAMES = {"WEBP": "WebP", "PPM": "Netpbm", "HEIF": "HEIC"}  # where Pillow's is not the usual one
_NETPBM_START = re.compile(rb"\s*P[1-6]\s")
_PNG_DEPTH_AT = 24
_AV1_HIGH_DEPTH = 0x40
_TIFF_PREVIEW = 1
_SUBFILE_TYPE_TAG = 254
_UNDONE_BY = {6: 8, 8: 6}  # The other orientations undo themselves.


def convert(data: bytes, kind: str, rules: ImageRules) -> Accepted:
    """Return a JPEG that looks like this file of Pillow's format `kind`, or raise Unusable."""
    name = _NAMES.get(kind, kind)
    notes = [f"converted from {name}"]
    try:
        with strict_pillow(rules.max_pixels):
            picture = _read(data, kind, rules, notes)
    except (Unusable, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels(rules) from None
    except UnidentifiedImageError:
        raise Unusable(
            "damaged",
            f"The {name} header is malformed, or of a variant that Pillow does not read. "
            "Replace the file, or save it again as an ordinary PNG or JPEG.",
        ) from None
    # Bad bytes reach Pillow's parsers as nearly every type of exception.
    except Exception as error:
        message = str(error).lower()
        if "out of memory" in message:
            raise MemoryError(message) from error
        if "truncated" in message or "not enough" in message:
            raise truncated(f"The {name} ends before its picture does") from None
        raise damaged(f"The {name} decoder reports {str(error)[:100]!r}") from None
    return encode(picture, stored_size(*picture.size, rules), rules, notes)


def _read(data: bytes, kind: str, rules: ImageRules, notes: list[str]) -> Picture:
    def salvage(reason: Reason, fault: str, remedy: str, note: str) -> None:
        if not rules.salvage:
            raise Unusable(reason, f"The image {fault}. --salvage {remedy}.")
        notes.append(f"salvaged: {note}")

    image = _open(data, kind)
    stored_size(*image.size, rules)  # Refuses what is too large before any pixel is loaded.
    bits = _depth(image, data)
    if bits > 8:
        fault = "has more than the 8 bits a sample that JPEG holds"
        salvage("high_bit_depth", fault, "scales it to 8 bits", "scaled to 8 bits")
    if _has_more_frames(image, data):
        salvage("multiple_frames", "has several frames", "takes the first", "first frame")

    # Pillow turns a TIFF upright as it loads it, and drops the tag. That is undone below, so that
    # --orientation decides, as for every other format.
    applied = _orientation(image) if kind == "TIFF" else 1
    image.load()
    if kind == "PNG" and not _checksums_hold(data):
        salvage("damaged", "fails a PNG checksum", "takes it as it decodes", "damaged")
    profile = image.info.get("icc_profile")
    profile = profile if isinstance(profile, bytes) else b""
    if kind in ("PPM", "HEIF") and image.mode.startswith("I"):
        # Their readers stretch deep grey to 16 bits, whatever the file's own depth.
        pixels = to_pixels(image.convert("I;16"), profile, 16)
    else:
        pixels = to_pixels(image, profile, bits)
    if bits > 8 and _zero_is_white(image):
        pixels = ~pixels  # Pillow does this only up to 8 bits.
    if applied != 1:
        pixels = turn(pixels, _UNDONE_BY.get(applied, applied))
    orientation = applied if kind == "TIFF" else _orientation(image)
    return Picture(pixels, (pixels.shape[1], pixels.shape[0]), orientation, profile)


def _open(data: bytes, kind: str) -> ImageFile.ImageFile:
    if kind != "HEIF":
        return Image.open(io.BytesIO(data), formats=[kind])
    try:
        plugin = import_extra("pillow_heif", "heic")
    except ShardkitError as error:
        raise Unusable("unsupported", f"The file is HEIC. {error}") from None
    # Registering the plugin instead would change what the host program's Pillow opens.
    image: ImageFile.ImageFile = plugin.HeifImageFile(io.BytesIO(data))
    return image


def _depth(image: ImageFile.ImageFile, data: bytes) -> int:
    """Return the bits a sample in the file. Pillow opens deep colour as if it had 8."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))))
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT]
    if image.format == "AVIF" and data[data.index(b"av1C") + 6] & _AV1_HIGH_DEPTH:
        return 10
    if image.format == "HEIF":
        return int(image.info["bit_depth"])
    if image.format == "PPM":
        # Pillow keeps the header's largest sample value only if it has to scale by it.
        arguments = image.tile[0].args
        is_deep = image.mode == "I" or (isinstance(arguments, tuple) and arguments[-1] > 255)
        return 16 if is_deep else 8
    return 8


def _zero_is_white(image: ImageFile.ImageFile) -> bool:
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else None
    return tags is not None and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0


def _has_more_frames(image: ImageFile.ImageFile, data: bytes) -> bool:
    if image.format == "PPM":
        return _has_second_netpbm(image, data)
    if not getattr(image, "is_animated", False):
        return False
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return True
    # Scanners and pyramids add smaller copies of the first page, which hold nothing of their own.
    for page in range(1, image.n_frames):
        image.seek(page)
        if is_own_picture := not image.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & _TIFF_PREVIEW:
            break
    image.seek(0)
    return is_own_picture


def _has_second_netpbm(image: ImageFile.ImageFile, data: bytes) -> bool:
    """Binary Netpbm pictures can follow each other in one file. Pillow sees only the first."""
    if data[:2] not in (b"P4", b"P5", b"P6"):
        return False
    pixel_bits = 1 if image.mode == "1" else _depth(image, data) * len(image.getbands())
    end = image.tile[0].offset + image.height * -(-image.width * pixel_bits // 8)
    return _NETPBM_START.match(data, end) is not None


def _orientation(image: Image.Image) -> int:
    try:
        return known_orientation(image.getexif().get(ORIENTATION_TAG))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1  # Unreadable metadata is no reason to lose a picture.


def _checksums_hold(png: bytes) -> bool:
    """Check the picture's chunks, which Pillow's `load` does not."""
    try:
        Image.open(io.BytesIO(png), formats=["PNG"]).verify()
    except SyntaxError:
        return False
    except OSError:
        pass  # The file is cut short, but after its picture, since that has loaded.
    return True
