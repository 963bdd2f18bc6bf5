"""Bicubic shrinking with antialiasing, as small matrix products, which outrun Pillow's loops.

Each output row is a weighted sum of a few input rows, and likewise for columns, so a resize is two
products with matrices that are nearly all zeros. Those are cut into bands, each a few output lines
and only the input lines that they draw on.

Samples are whole numbers below 1,024 and weights multiples of 2^-13, so float32 sums are exact.
The result is therefore the same whatever order a machine's BLAS adds in.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import count
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Rows, columns and channels."""

Plane = NDArray[np.uint8]
"""Rows and columns of one channel."""

_Floats = NDArray[np.float32]
_Band = tuple[slice, _Floats]
"""A few neighbouring output lines: the input lines that they draw on, and their weights."""

_WEIGHT_STEPS = 1 << 13
# Wider bands multiply more zeros, and narrower ones make more calls. These measured best.
_BAND_ROWS, _BAND_COLUMNS = 8, 16
_STRIP_BANDS = 64
_MAX_FLOATS = 1 << 22
_MAX_REMEMBERED_LENGTH = 1024
# OpenBLAS starts threads for larger products, which would fight the other workers for cores.
_MAX_PRODUCT = (1 << 19) - 1


def shrink(
    pixels: Pixels, size: tuple[int, int], extent: tuple[float, float], *, halve_chroma: bool
) -> list[Plane]:
    """Scale the first `extent` (width, height) of `pixels` to `size`, as a plane a channel.

    With `halve_chroma`, planes after the first have half that size, rounded up, as in 4:2:0 JPEG.
    """
    across, down = extent[0] / size[0], extent[1] / size[1]
    lines = pixels.transpose(0, 2, 1)
    if not halve_chroma:
        return _shrink_planes(lines, size, across, down)
    half_size = -(-size[0] // 2), -(-size[1] // 2)
    return [
        *_shrink_planes(lines[:, :1], size, across, down),
        *_shrink_planes(_chroma_sums(pixels), half_size, across, down, gain=1 / 4),
    ]


def _chroma_sums(pixels: Pixels) -> NDArray[np.uint16]:
    """Add up squares of four, as an encoder of 4:2:0 does, which leaves a quarter to filter."""
    pairs = pixels[::2].astype(np.uint16)
    pairs[: len(pixels) // 2] += pixels[1::2]
    pairs[len(pixels) // 2 :] *= 2  # a last row or column without a partner counts twice
    left, right = (pairs[:, first::2, 1:].transpose(0, 2, 1) for first in (0, 1))
    squares, whole = np.empty(left.shape, np.uint16), right.shape[2]
    np.add(left[:, :, :whole], right, out=squares[:, :, :whole], order="C")
    squares[:, :, whole:] = 2 * left[:, :, whole:]
    return squares


def _shrink_planes(
    lines: NDArray[Any], size: tuple[int, int], across: float, down: float, gain: float = 1
) -> list[Plane]:
    """Return planes of `size`, each of whose samples stands for `across` by `down` of `lines`.

    The axes of `lines` are row, plane and column. With the plane in the middle, one product
    serves all planes, in either direction. `gain` scales the result.
    """
    height, planes, width = lines.shape
    row_bands = _bands(height, down, size[1], _BAND_ROWS, gain)
    column_bands = _bands(width, across, size[0], _BAND_COLUMNS, 1)
    # A large picture becomes floats a band at a time, and its result a strip at a time.
    if lines.size <= _MAX_FLOATS:
        lines = lines.astype(np.float32, order="C")
    elif planes > 1:
        alone = np.split(lines, planes, axis=1)
        return [_shrink_planes(one, size, across, down, gain)[0] for one in alone]
    result = np.empty((size[1] * planes, size[0]), np.uint8)
    for first in range(0, len(row_bands), _STRIP_BANDS):
        wide = _mix(row_bands[first : first + _STRIP_BANDS], lines.reshape(height, -1), "C")
        narrow = _mix(column_bands, wide.reshape(-1, width).T, "F").T
        result[first * _BAND_ROWS * planes :][: len(narrow)] = narrow.clip(0, 255, out=narrow)
    return [np.ascontiguousarray(result[plane::planes]) for plane in range(planes)]


def _mix(bands: list[_Band], lines: NDArray[Any], order: Literal["C", "F"]) -> _Floats:
    """Return the bands' weighted sums of `lines`, rounded, in the memory order that they have."""
    height = len(bands[0][1])
    total = height * (len(bands) - 1) + len(bands[-1][1])
    sums = np.empty((total, lines.shape[1]), np.float32, order)
    step = max(1, _MAX_PRODUCT // bands[0][1].size)
    for at in range(0, lines.shape[1], step):
        given, made = lines[:, at : at + step], sums[:, at : at + step]
        for first, (source, weights) in zip(count(0, height), bands):
            np.matmul(weights, given[source], made[first : first + height])  # casts bytes to floats
    return np.rint(sums, out=sums)


def _bands(length: int, scale: float, new_length: int, band_lines: int, gain: float) -> list[_Band]:
    # A dataset repeats a few hundred sizes. Long axes are not remembered, to bound the memory.
    make = _remembered_bands if length <= _MAX_REMEMBERED_LENGTH else _make_bands
    return make(length, scale, new_length, band_lines, gain)


def _make_bands(
    length: int, scale: float, new_length: int, band_lines: int, gain: float
) -> list[_Band]:
    """Return the weights for one axis, cut into bands that leave out most of the zeros."""
    sources, weights = _taps(length, scale, new_length)
    lines = np.arange(new_length)
    starts = sources[0, ::band_lines]
    offsets = sources - starts[lines // band_lines]
    span = int(offsets.max()) + 1
    matrix = np.zeros((new_length, span), np.float32)
    matrix[lines, offsets] = weights * gain
    # Column-major weights make the pass across an image a quarter faster.
    return [
        (slice(start, start + span), matrix[first : first + band_lines, : length - start].copy("F"))
        for first, start in zip(count(0, band_lines), starts.tolist())
    ]


_remembered_bands = lru_cache(maxsize=512)(_make_bands)


def _taps(length: int, scale: float, new_length: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the input lines and their weights, in a column for each output line."""
    stretch = max(scale, 1.0)
    taps = min(length, math.ceil(4 * stretch))
    centres = (np.arange(new_length) + 0.5) * scale - 0.5
    sources = np.ceil(centres - 2 * stretch).clip(0, length - taps) + np.arange(taps)[:, None]
    weights = _cubic(np.abs(sources - centres) / stretch)
    # Rounding the running sum spreads the error, and leaves a flat colour exactly as it is.
    running = weights.cumsum(axis=0)
    steps = np.diff(np.rint(running / running[-1] * _WEIGHT_STEPS), axis=0, prepend=0)
    return sources.astype(np.intp), (steps / _WEIGHT_STEPS).astype(np.float32)


def _cubic(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """The Catmull-Rom kernel, which Pillow calls BICUBIC."""
    x = np.minimum(x, 2.0)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
