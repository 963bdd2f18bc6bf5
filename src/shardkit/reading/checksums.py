"""The checksum of a stored file."""

from __future__ import annotations

from contextlib import closing

from google_crc32c import extend

from shardkit.format.manifest import Checksum
from shardkit.storage import Store


def checksum_of(store: Store, name: str, size: int) -> Checksum:
    """Read up to `size` bytes of a file in large blocks."""
    read = crc = 0
    with closing(store.stream(name, size)) as blocks:
        for data in blocks:
            read, crc = read + len(data), extend(crc, data)
    return Checksum(read, crc)
