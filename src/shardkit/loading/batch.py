"""One step's records."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, eq=False)
class Batch:
    """Every field has `batch_size` items.

    `images` is a list of encoded JPEGs, or with `image_size` one uint8 array. `labels` is an int64
    array, with -1 for no label. `valid` is a bool array: False marks padding, which repeats a real
    record. From `to_torch`, the arrays are tensors.
    """

    keys: list[str]
    images: Any = field(repr=False)
    labels: Any
    meta: list[dict[str, Any]]
    valid: Any

    def __len__(self) -> int:
        return len(self.keys)
