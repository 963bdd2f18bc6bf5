"""Loads the compiled kernel and calls it. c/kernel.c says what it does."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.loading.pixels.target import Target
from shardkit.loading.pixels.with_pillow import MAY_GO_DOWN_FIRST

INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")


class _Target(ctypes.Structure):
    _fields_ = (
        ("height", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("filter", ctypes.c_int32),
        ("exact", ctypes.c_int32),
        ("channels_first", ctypes.c_int32),
        ("may_go_down_first", ctypes.c_int32),
        ("value_bytes", ctypes.c_int32),
        ("values", ctypes.c_void_p),
    )


class Kernel:
    def __init__(self, library: Path) -> None:
        """Raises OSError if the library does not load."""
        loaded = ctypes.CDLL(str(library))  # whose calls release the GIL
        self.has_avx2 = bool(loaded.has_avx2())
        self._decode_batch = loaded.decode_batch
        self._decode_batch.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_void_p] * 6]
        self._decode_batch.restype = None

    def decode_into(
        self,
        out: NDArray[Any],
        jpegs: Sequence[bytes],
        boxes: NDArray[np.float64],
        mirrored: NDArray[np.bool_],
        target: Target,
    ) -> list[int]:
        """Fill the rows of `out`, and return those that are left for Pillow."""
        count = len(jpegs)
        boxes, mirrored = np.ascontiguousarray(boxes, float), np.ascontiguousarray(mirrored, bool)
        # The kernel gets bare addresses, and would write wherever a wrong shape led it.
        if out.shape != (count, *target.shape) or out.dtype != target.dtype or not out.flags.carray:
            raise ValueError(f"`out` is not {count} contiguous, writable images of {target}.")
        if (boxes.shape, mirrored.shape) != ((count, 4), (count,)):
            raise ValueError(f"There must be a box and a flip for each of the {count} images.")
        values, done = target.values, np.zeros(count, bool)
        described = _Target(
            target.height,
            target.width,
            INTERPOLATIONS.index(target.interpolation),
            target.exact,
            target.channels_first,
            MAY_GO_DOWN_FIRST,
            out.itemsize,
            values.ctypes.data,
        )
        addresses = (np.frombuffer(jpeg, np.uint8).ctypes.data for jpeg in jpegs)  # of views too
        files = (ctypes.c_void_p * count)(*addresses)
        sizes = (ctypes.c_size_t * count)(*map(len, jpegs))
        self._decode_batch(
            out.ctypes.data,
            count,
            files,
            sizes,
            boxes.ctypes.data,
            mirrored.ctypes.data,
            ctypes.byref(described),
            done.ctypes.data,
        )
        return [row for row, filled in enumerate(done.tolist()) if not filled]


@cache
def load() -> Kernel | str:
    """Return the fastest kernel that this processor runs, or one sentence on why there is none."""
    # Imported late, or `python -m` would warn that the module it is to run is loaded already.
    from shardkit.loading.pixels import build

    remedy = f"install a C compiler and run `python -m {build.__name__}`"
    plain = build.PACKAGE / build.library_name("plain")
    if not plain.exists():
        return f"Decoding is slower because shardkit's kernel is not built: {remedy}."
    try:
        kernel = Kernel(plain)
        return Kernel(build.PACKAGE / build.library_name("avx2")) if kernel.has_avx2 else kernel
    except OSError as error:
        return f"Decoding is slower because shardkit's kernel does not load ({error}): {remedy}."
