"""Which part of each image fills a fixed size. Every decoder takes its boxes from here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.loading.hashing import Numbers, derive, fractions
from shardkit.loading.options import Options, one_of, whole
from shardkit.loading.pixels import Target

DRAWS = 5
MAX_SIDE = 16_384
_MAX_STRETCH = math.log(4 / 3)
_MIN_RANDOM_AREA = 0.08
_FILTERS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming")
_NEED_IMAGE_SIZE = (
    *("crop", "crop_area", "flip", "resize", "interpolation"),
    *("channels_first", "dtype", "mean", "std"),
)


@dataclass(frozen=True)
class Crop:
    target: Target
    random: bool
    area: float
    flip: bool
    resize: int | tuple[int, int] | None  # the shorter side, or height and width

    @classmethod
    def of(cls, options: Options) -> Crop | None:
        """Check the options on pixels. Return None if there is no `image_size`."""
        random = one_of("crop", options.crop, ("center", "random")) == "random"
        if options.image_size is None:
            for name in _NEED_IMAGE_SIZE:
                default, given = getattr(Options, name), getattr(options, name)
                if given is not None and (default is None or given != default):
                    raise UsageError(f"{name} acts on images of a fixed size. Give image_size.")
            return None
        target, area, resize = _target(options), options.crop_area, options.resize
        if resize is not None:
            if area is not None:
                raise UsageError("resize and crop_area both say how much to keep. Give one.")
            sides = _sides("resize", resize)
            if sides[0] < target.height or sides[1] < target.width:
                raise UsageError(f"resize is {resize}, too small to crop image_size from.")
            resize = sides if isinstance(resize, tuple | list) else sides[0]
        if area is None:
            area = _MIN_RANDOM_AREA if random else 1.0
        if not isinstance(area, Real) or not 0 < area <= 1:
            raise UsageError(f"crop_area must be above 0 and at most 1, not {area!r}.")
        return cls(target, random, float(area), bool(options.flip), resize)

    def boxes(self, xp: Any, widths: Any, heights: Any, draws: Sequence[Any]) -> list[Any]:
        """Return left, top, right, bottom and mirrored, from DRAWS arrays of numbers in [0, 1).

        `xp` is NumPy or TensorFlow, and the sizes are its float64 arrays.
        """
        box = self._box_by_area if self.resize is None else self._box_of_resized
        return [*box(xp, widths, heights, draws), xp.floor(draws[4] * (2 if self.flip else 1))]

    def boxes_of(
        self, numbers: Numbers, widths: Numbers, heights: Numbers, key: int
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return each record's box and whether it is mirrored. No layout changes them."""
        draws = [fractions(numbers, derive(key, draw)) for draw in range(DRAWS)]
        *box, mirrored = self.boxes(np, widths.astype(float), heights.astype(float), draws)
        return np.stack(box, axis=1), mirrored > 0

    def _box_by_area(self, xp: Any, widths: Any, heights: Any, draws: Sequence[Any]) -> list[Any]:
        aspect: Any = self.target.width / self.target.height
        if self.random:
            aspect *= xp.exp((2 * draws[0] - 1) * _MAX_STRETCH)
            area = (self.area + (1 - self.area) * draws[1]) * widths * heights
            width = xp.minimum(xp.sqrt(area * aspect), xp.minimum(widths, heights * aspect))
        else:
            width = xp.minimum(widths, heights * aspect) * math.sqrt(self.area)
        width, height = (xp.maximum(xp.floor(side + 0.5), 1) for side in (width, width / aspect))
        across, down = draws[2:4] if self.random else (0.5, 0.5)
        left = xp.floor((widths - width + 1) * across)
        top = xp.floor((heights - height + 1) * down)
        return [left, top, left + width, top + height]

    def _box_of_resized(
        self, xp: Any, widths: Any, heights: Any, draws: Sequence[Any]
    ) -> list[Any]:
        """Round as torchvision's Resize and CenterCrop do, then go back to the stored pixels."""
        if isinstance(self.resize, tuple):
            resized = [side + 0 * widths for side in reversed(self.resize)]
        else:
            shorter = xp.minimum(widths, heights)
            resized = [xp.floor(self.resize * side / shorter) for side in (widths, heights)]
        starts, ends, wanted = [], [], (self.target.width, self.target.height)
        for stored, size, kept, draw in zip(
            (widths, heights), resized, wanted, draws[2:4], strict=True
        ):
            spare = size - kept
            start = xp.floor((spare + 1) * draw) if self.random else xp.round(spare / 2)
            starts.append(start * stored / size)
            ends.append((start + kept) * stored / size)
        return [*starts, *ends]


def _target(options: Options) -> Target:
    normalised = options.mean is not None or options.std is not None
    dtype = _name_of(options.dtype or ("float32" if normalised else "uint8"))
    if one_of("dtype", dtype, ("uint8", "float32", "float16")) == "uint8" and normalised:
        raise UsageError('mean and std need floats. Pass dtype="float32", or leave dtype out.')
    std = _per_channel("std", options.std, 1)
    if min(std) <= 0:
        raise UsageError(f"std must be above 0, not {options.std!r}.")
    mean = _per_channel("mean", options.mean, 0)
    if max(mean) > 1:
        raise UsageError("mean and std are for pixels from 0 to 1. Divide yours by 255.")
    # torchvision's InterpolationMode has the same names for values.
    interpolation = getattr(options.interpolation, "value", options.interpolation)
    return Target(
        *_sides("image_size", options.image_size),
        one_of("interpolation", interpolation, _FILTERS),
        exact=options.resize is not None,
        channels_first=bool(options.channels_first),
        dtype=dtype,
        mean=mean,
        std=std,
    )


def _name_of(dtype: Any) -> str:
    """Take a type's name, or the type itself from NumPy, torch or TensorFlow."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    return name.removeprefix("torch.")


def _sides(name: str, size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    height, width = (whole(f"A side of {name}", side, 1, MAX_SIDE) for side in sides)
    return height, width


def _per_channel(name: str, given: Any, default: float) -> tuple[float, float, float]:
    try:
        values = np.asarray_chkfinite(default if given is None else given, float)
        red, green, blue = np.broadcast_to(values, 3).tolist()
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a number, or one for each of R, G and B.") from None
    return red, green, blue
