"""Where a repair makes files, and how they become part of the dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shardkit.commit.protocol import CommitProtocol
from shardkit.commit.work_files import unique
from shardkit.errors import ShardkitError
from shardkit.format.manifest import Checksum, Manifest
from shardkit.storage import Store
from shardkit.storage.base import WORK
from shardkit.writing.sinks import sink

# A commit sweeps away only folders named for a version, so it never touches this one.
FOLDER = f"{WORK}/repairs"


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
        CommitProtocol(self.store).amend(dataset, change)

    def clear(self) -> None:
        """Remove all drafts, those of a repair that was killed too."""
        self.store.delete_tree(FOLDER)
