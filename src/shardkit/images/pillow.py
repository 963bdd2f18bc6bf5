"""The work that needs Pillow, which is loaded only when a file calls for it.

`strict_pillow` makes it refuse cut files and keep quiet. Those settings are global, so the threads
that are inside share one set of changes, and the last to leave restores the host program's.
`to_pixels` brings any of Pillow's modes to 8-bit grey or RGB that looks the same. The last two
functions serve the rare JPEGs that the strict decoder cannot finish: damaged ones, and CMYK.
"""

from __future__ import annotations

import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFile, JpegImagePlugin, _imaging

from shardkit.images.resample import Pixels
from shardkit.images.verdicts import DEFAULT_MAX_PIXELS, ImageRules

_lock = threading.Lock()
_undo = ExitStack()
_users = 0


@contextmanager
def strict_pillow(max_pixels: int) -> Iterator[None]:
    """Inside, Pillow refuses cut files, allows `max_pixels`, and neither warns nor prints."""
    global _users
    with _lock:
        if not _users:
            _take_over()
        _users += 1
        # Pillow raises at twice its limit. Never lower it: other threads may rely on it.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, max_pixels // 2 + 1)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def size_of(data: bytes) -> tuple[int, int] | None:
    """Return the width and height in a PNG's, GIF's, BMP's or JPEG's header, or else None."""
    with strict_pillow(DEFAULT_MAX_PIXELS), suppress(Exception):  # parsers raise every type
        return Image.open(io.BytesIO(data), formats=["PNG", "GIF", "BMP", "JPEG"]).size
    return None


def _take_over() -> None:
    _undo.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    _undo.callback(setattr, ImageFile, "LOAD_TRUNCATED_IMAGES", ImageFile.LOAD_TRUNCATED_IMAGES)
    ImageFile.LOAD_TRUNCATED_IMAGES = False

    _undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"PIL\.")

    # Without any handler, the logging module prints errors to stderr.
    logger, handler = logging.getLogger("PIL"), logging.NullHandler()
    logger.addHandler(handler)
    _undo.callback(logger.removeHandler, handler)

    if set_handler := _libtiff_error_hook():
        _undo.callback(set_handler, set_handler(None))


@cache
def _libtiff_error_hook() -> Callable[[int | None], int | None] | None:
    """Return the function that replaces libtiff's error handler, which writes to stderr."""
    # A Pillow built without libtiff, or with it linked in, does not offer the function.
    with suppress(OSError, AttributeError, ImportError):
        import ctypes  # Python can be built without it.

        hook = ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler
        hook.argtypes, hook.restype = [ctypes.c_void_p], ctypes.c_void_p
        return hook
    return None


def as_array(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)


def to_pixels(image: Image.Image, profile: bytes, bits: int = 8) -> Pixels:
    """Return grey or RGB pixels, with anything transparent laid on white."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _to_8_bits(image, bits)
    if image.mode == "CMYK" and (transform := _ink_to_screen(profile)):
        return as_array(transform.apply(image))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image.convert(mode + "A")
        image = Image.new(mode, image.size, "white")
        image.paste(layer, mask=layer)
    return as_array(image if image.mode == mode else image.convert(mode))


def _to_8_bits(image: Image.Image, bits: int) -> Pixels:
    """Scale unsigned samples by their depth. Others have no fixed range: use the one found."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        low, high = 0.0, 2.0**bits - 1
    else:
        low, high = min(0.0, float(values.min())), max(1.0, float(values.max()))
    scale = 255 / (high - low)
    return np.rint(values * scale - low * scale).clip(0, 255).astype(np.uint8)[:, :, np.newaxis]


# Many files share one profile, and building a transform takes longer than applying it.
@lru_cache(maxsize=4)
def _ink_to_screen(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if there is no usable CMYK profile."""
    with suppress(OSError, ImageCms.PyCMSError):
        return ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            "CMYK",
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            ImageCms.Flags.BLACKPOINTCOMPENSATION,
        )
    return None


def decode_leniently(data: bytes, reduction: int, rules: ImageRules) -> Pixels | None:
    """Return what `libjpeg.decode` would if it let warnings pass, or None for a fatal fault."""
    with strict_pillow(rules.max_pixels):
        try:
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
            if reduction > 1:
                least = max(1, image.width // reduction), max(1, image.height // reduction)
                image.draft(None, least)
            # The arithmetic decoder cannot pause for more input.
            image.decodermaxblock = len(data)
            image.load()
        except (OSError, SyntaxError, ValueError):
            return None
    return ~as_array(image) if image.mode == "CMYK" else as_array(image)


def adobe_cmyk_to_rgb(pixels: Pixels, profile: bytes) -> Pixels:
    """Convert samples stored in Adobe's way, where 255 is no ink."""
    height, width, _ = pixels.shape
    return to_pixels(
        Image.frombytes("CMYK", (width, height), pixels.data, "raw", "CMYK;I"), profile
    )
