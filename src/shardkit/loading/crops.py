"""Which part of each image fills a fixed size. Every decoder takes its boxes from here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.loading.permutations import Numbers, derive, fractions
from shardkit.loading.settings import one_of, whole

DRAWS = 5
MAX_SIDE = 16_384
_MAX_STRETCH = math.log(4 / 3)
_MIN_RANDOM_AREA = 0.08


@dataclass(frozen=True)
class Crop:
    height: int
    width: int
    random: bool
    area: float
    flip: bool

    @classmethod
    def checked(
        cls, size: int | tuple[int, int] | None, crop: str, area: float | None, flip: bool
    ) -> Crop | None:
        """Return None if images are to stay encoded."""
        random = one_of("crop", crop, ("center", "random")) == "random"
        if size is None:
            if random or flip or area is not None:
                raise UsageError("crop, crop_area and flip act on decoded images. Give image_size.")
            return None
        sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        height, width = (whole("A side of image_size", side, 1, MAX_SIDE) for side in sides)
        if area is None:
            area = _MIN_RANDOM_AREA if random else 1.0
        if not isinstance(area, Real) or not 0 < area <= 1:
            raise UsageError(f"crop_area must be above 0 and at most 1, not {area!r}.")
        return cls(height, width, random, float(area), bool(flip))

    def boxes(self, xp: Any, widths: Any, heights: Any, draws: Sequence[Any]) -> list[Any]:
        """Return left, top, width, height and mirrored, from DRAWS arrays of numbers in [0, 1).

        `xp` is NumPy or TensorFlow, and the sizes are its float64 arrays.
        """
        aspect: Any = self.width / self.height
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
        return [left, top, width, height, xp.floor(draws[4] * (2 if self.flip else 1))]

    def boxes_of(self, numbers: Numbers, widths: Numbers, heights: Numbers, key: int) -> Numbers:
        """Return a row of `boxes` for each record, which no rank or batch size changes."""
        draws = [fractions(numbers, derive(key, draw)) for draw in range(DRAWS)]
        columns = self.boxes(np, widths.astype(float), heights.astype(float), draws)
        return np.stack(columns, axis=1).astype(np.int64)
