"""What the planner asks of a source."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from shardkit.errors import ShardkitError

IMAGE_EXTENSIONS = (
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "bmp", "gif", "webp", "tif", "tiff",
)  # fmt: skip

TRAINING = ("train", "training")
SPLIT_FOLDERS = frozenset({*TRAINING, "val", "valid", "validation", "test", "testing"})
USUAL_SPLITS = SPLIT_FOLDERS | {"dev", "eval"}  # not read as splits, but worth a warning

BACKGROUND = "background"  # the class of label 0 under --first-label 1

MAX_IMAGES = 100_000_000  # in one run; planning holds about 200 bytes for each


@dataclass
class Inventory:
    """Every image of a source, a row each, in any order and unique by split and key.

    The table always has `key` (large_string), `size` and `version` (int64; -1 and 0 for a file
    that is not there). It has these where the source knows them:

    - `split`, `label`: names as text, plain or dictionary-encoded. A null label means none.
    - `group`: text, from the group column.
    - `reason`, `detail`: why the image is left out before it is even read; null otherwise.
    - `meta/<name>`: one for each entry of `meta`, of the type that `META_TYPES` gives it.
    - `path`, `offset`, `note`: where the image lies inside another dataset, and its history.
    """

    table: pa.Table
    ignored: dict[str, int] = field(default_factory=dict)  # other files, by extension or cause
    meta: dict[str, str] = field(default_factory=dict)
    classes: list[str] | None = None  # set where the source has numbered its classes already
    warnings: list[str] = field(default_factory=list)
    exclusions: set[tuple[str, str]] = field(default_factory=set)  # (split, key), kept out before


class Source(Protocol):
    """Small and picklable, since it travels to every listing task."""

    @property
    def kind(self) -> str:
        """One of folder, glob, list, rows and dataset."""

    @property
    def root(self) -> str:
        """The canonical path or URL that keys are relative to."""

    def signature(self) -> str:
        """Return a digest of any content, such as list files, that a resumed plan relies on."""

    def parts(self, count: int) -> list[Any]:
        """Divide the listing for about `count` workers. Each part is small and picklable."""

    def list_part(self, part: Any) -> pa.Table:
        """List one part, as a table that survives a trip through Parquet."""

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        """Combine the tables of all parts, which come in any order.

        Labels are final, with `label_pattern` applied. A meta column that the dataset has
        already, in `known_meta`, keeps that type.
        """


def without_point_zero(label: str) -> str:
    """Return `3` for `3.0` or `3,00`, as spreadsheets write whole numbers."""
    return re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", label)


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise ShardkitError(
            f"The source has more than {MAX_IMAGES:,} images, the limit for one run. Pack a part "
            "of it, then add the others with --append and the same --image-root."
        )
