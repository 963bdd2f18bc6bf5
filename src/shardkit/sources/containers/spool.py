"""Temporary storage, in the destination's work folder, for images that cannot be read in place.

Images are laid end to end in segments, each named by the hash of its content and published whole.
So a pass that is repeated after a kill writes only the segments that are not there yet, and two
passes at once cannot disturb each other. The commit deletes the folder with the rest of its work.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import xxhash

from shardkit.errors import Conflict, NotFound
from shardkit.storage import Access, Store, open_store

SEGMENT_BYTES = 32 << 20


class Segment(NamedTuple):
    location: str
    starts: list[int]  # of each image


@dataclass(frozen=True)
class Spool:
    dest: str
    folder: str
    access: Access

    @property
    def location(self) -> str:
        return self._store.locate(self.folder)

    def store(self, images: list[bytes]) -> Segment:
        """Write these images as one segment, unless that is done."""
        data = b"".join(images)
        name = xxhash.xxh3_128_hexdigest(data)
        found = self._store.stat(f"{self.folder}/{name}")
        if data and (found is None or found.size != len(data)):
            self._store.delete([f"{self.folder}/{name}"] if found else [])
            self.save(name, data)
        starts = list(accumulate(map(len, images), initial=0))[:-1]
        return Segment(f"{self.location}/{name}", starts)

    def save(self, name: str, data: bytes) -> None:
        with suppress(Conflict):  # another pass was first, with the same content
            self._store.create(f"{self.folder}/{name}", data)

    def load(self, name: str) -> bytes | None:
        try:
            return self._store.read(f"{self.folder}/{name}")
        except NotFound:
            return None

    def size(self) -> int:
        return sum(found.size for found in self._store.files(self.folder).values())

    def clear(self) -> None:
        self._store.delete_tree(self.folder)

    @property
    def _store(self) -> Store:
        return open_store(self.dest, self.access)
