"""Parts out of a range of a file, which is checked whole against a running CRC32C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from google_crc32c import extend


class Excerpt(NamedTuple):
    name: str
    start: int
    length: int
    crc_before: int  # of the file up to the range
    crc_after: int
    offsets: Sequence[int]  # of the parts in the file: in order, apart, and within the range
    sizes: Sequence[int]

    def cut(self, data: bytes) -> Parts:
        """Check and slice the bytes that were read for this range."""
        intact = len(data) == self.length and extend(self.crc_before, data) == self.crc_after
        base, pairs = self.start, zip(self.offsets, self.sizes, strict=True)
        parts = [data[(start := at - base) : start + size] for at, size in pairs]
        return Parts(parts, None if intact else data)


class Parts(NamedTuple):
    contents: list[bytes]
    suspect: bytes | None  # all that was read, if it is short or fails the checksum
