"""Make Pillow strict and silent for a while, then give the host program its settings back.

Pillow's pixel limit, its tolerance of cut files and its ways of complaining are all global, so
the threads that are inside share one set of changes, and the last to leave undoes them.
"""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from PIL import Image, ImageFile, _imaging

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
