"""Reading large parts of a file straight into their own `bytes`, with one system call.

Slicing would copy each a second time, and hold the GIL while it does. Only the C API can make a
`bytes` and fill it afterwards, which it allows for as long as nothing else has seen the object.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import c_char_p, c_int, c_ssize_t, py_object
from functools import reduce

from google_crc32c import extend

from shardkit.storage.excerpts import Excerpt

_MIN_MEAN_BYTES = 12 << 10  # below this, making a part costs more than copying it
_MAX_PARTS = 511  # a call takes 1,024 buffers, and each part has a gap before it
_WRITABLE = 0x200  # PyBUF_WRITE

_new_bytes = ctypes.PYFUNCTYPE(py_object, c_char_p, c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_view = ctypes.PYFUNCTYPE(py_object, c_char_p, c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def blanks_for(excerpt: Excerpt) -> list[bytes] | None:
    """Return unfilled parts for `fill`, or None if slicing is faster."""
    if len(excerpt.sizes) > min(_MAX_PARTS, excerpt.length // _MIN_MEAN_BYTES):
        return None
    return [_new_bytes(None, size) for size in excerpt.sizes]


def fill(descriptor: int, excerpt: Excerpt, blanks: list[bytes]) -> bool:
    """Return whether the range was read whole and intact. If not, no one may see the blanks."""
    buffers: list[bytearray | memoryview] = []
    at = excerpt.start
    for offset, blank in zip(excerpt.offsets, blanks, strict=True):
        buffers += bytearray(offset - at), _view(blank, len(blank), _WRITABLE)
        at = offset + len(blank)
    buffers.append(bytearray(excerpt.start + excerpt.length - at))
    try:
        whole = os.preadv(descriptor, buffers, excerpt.start) == excerpt.length
    except OSError:
        return False
    return whole and reduce(extend, buffers, excerpt.crc_before) == excerpt.crc_after
