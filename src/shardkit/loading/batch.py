"""One step's records: as they were read, and as the trainer gets them."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from shardkit.loading.hashing import Numbers
    from shardkit.loading.records import Rows


@dataclass(slots=True, eq=False)
class Batch:
    """Every field has `batch_size` items. For torch, the arrays are tensors.

    `images` is a list of encoded JPEGs, one array of decoded images, or a transform's stacked
    results. `labels` is an int64 array, with -1 for no label. `valid` is a bool array: False marks
    padding, or the place of a damaged record, either of which repeats a real record.

    With `image_size`, `crop_boxes` has each crop's left, top, right and bottom in the pixels of the
    stored image, and `flipped` says which crops were then mirrored. A dataset with several labels a
    record has them in `multi_hot`, a float32 array of (batch, classes).
    """

    keys: list[str]
    images: Any = field(repr=False)
    labels: Any
    meta: list[dict[str, Any]]
    valid: Any
    _: KW_ONLY
    crop_boxes: Any = field(default=None, repr=False)
    flipped: Any = field(default=None, repr=False)
    multi_hot: Any = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.keys)


class Encoded(NamedTuple):
    """All that it takes to make a Batch, in this process or another."""

    rows: Rows
    valid: int  # the rows after these are padding
    draws: Numbers  # a number for each row, from which its crop and its transform draw
    seed: int
    epoch: int
    spare: Rows | None = None  # one sound record, to repeat if all of these are damaged
