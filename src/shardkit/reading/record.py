"""One stored image."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Record:
    """`image` is the encoded JPEG. `label` is a position in the dataset's classes, or None."""

    key: str
    image: bytes = field(repr=False)
    label: int | None
    width: int
    height: int
    meta: dict[str, Any]

    @property
    def labels(self) -> list[int] | None:
        """All the record's classes, or None if it is unlabelled."""
        return None if self.label is None else [self.label]


class MultiLabelRecord(Record):
    """A record of a dataset packed with --multi-label. Its `label` is always None."""

    __slots__ = ()

    @property
    def labels(self) -> list[int] | None:
        return self.meta.get("labels")
