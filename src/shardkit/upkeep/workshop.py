"""Where a repair makes files, and how they become part of the dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shardkit.commit.job import unique
from shardkit.errors import Conflict, ShardkitError, StorageError
from shardkit.format.layout import MANIFEST
from shardkit.format.manifest import Checksum, Manifest
from shardkit.storage import Store
from shardkit.storage.base import WORK
from shardkit.writing.sinks import sink

# A commit sweeps away only folders named for a version, so it never touches this one.
FOLDER = f"{WORK}/repairs"

_TRIES = 8


class Prevented(ShardkitError):
    """Says why one file cannot be rebuilt. The repair goes on with the others."""


@dataclass
class Workshop:
    store: Store
    installed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def draft(self, pieces: Iterable[bytes]) -> tuple[str, Checksum]:
        """Write a file that no reader sees."""
        name = self.new_name()
        with sink(self.store, name) as file:
            for piece in pieces:
                file.write(piece)
        return name, file.checksum

    def new_name(self) -> str:
        return f"{FOLDER}/{unique()}"

    def install(self, draft: str, name: str) -> None:
        """Replace a file atomically."""
        self.store.move([(draft, name)], overwrite=True)
        self.installed.append(name)

    def record(self, dataset: str, change: Callable[[Manifest], Manifest]) -> None:
        """Apply a change to the newest manifest, which an append may replace at any moment."""
        for remaining in reversed(range(_TRIES)):
            data, token = self.store.read_versioned(MANIFEST)
            manifest = Manifest.decode(data, self.store.locate(MANIFEST))
            if manifest.id != dataset:
                raise Conflict(f"{self.store.url} became another dataset during the repair.")
            if (changed := change(manifest)) == manifest:
                return
            try:
                self.store.replace(MANIFEST, changed.encode(), token)
                return
            except StorageError:  # the next round also learns whether this write landed
                if not remaining:
                    raise

    def clear(self) -> None:
        """Remove all drafts, those of a repair that was killed too."""
        self.store.delete_tree(FOLDER)
