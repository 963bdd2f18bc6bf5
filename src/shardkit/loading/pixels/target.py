"""What a model takes: the size, layout and type of a batch of images."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Target:
    """The caller has checked the values.

    `interpolation` names one of Pillow's filters. With `exact`, the pixels are those of Pillow's
    resize of the fully decoded image. Without it, a large image may be decoded at 1/2, 1/4 or 1/8
    of its size first. Floats are `(value / 255 - mean) / std`.
    """

    height: int
    width: int
    interpolation: str = "bilinear"
    exact: bool = False
    channels_first: bool = False
    dtype: str = "uint8"
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[float, float, float] = (1, 1, 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image."""
        if self.channels_first:
            return 3, self.height, self.width
        return self.height, self.width, 3

    @cached_property
    def values(self) -> NDArray[Any]:
        """What is stored for each of the 256 levels of each channel, as (3, 256)."""
        levels = np.tile(np.arange(256, dtype=np.float32), (3, 1))
        if self.dtype != "uint8":
            mean, std = np.array([self.mean, self.std], np.float32)[:, :, None]
            levels = (levels / 255 - mean) / std
        return levels.astype(self.dtype)

    def empty(self, count: int) -> NDArray[Any]:
        """Return a batch to decode into."""
        return np.empty((count, *self.shape), self.dtype)
