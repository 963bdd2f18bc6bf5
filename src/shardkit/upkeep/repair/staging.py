"""Where a repair writes new files, out of readers' sight, before it moves them into place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardkit.commit.work_files import unique
from shardkit.errors import ShardkitError
from shardkit.format.manifest import Checksum
from shardkit.storage import WORK, Store
from shardkit.writing.sinks import sink

# A commit deletes only the work folders that are named for a version, so it never touches this one.
FOLDER = f"{WORK}/repairs"


class CannotRebuild(ShardkitError):
    """Says why one file cannot be rebuilt. The repair goes on with the others."""


@dataclass
class Staging:
    """One repair's new files: which of them it has `installed`, and `warnings` about them."""

    store: Store
    installed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def write(self, pieces: Iterable[bytes]) -> tuple[str, Checksum]:
        """Stage a file, and return its temporary name and its checksum."""
        name = self.new_name()
        with sink(self.store, name) as file:
            for piece in pieces:
                file.write(piece)
        return name, file.checksum

    def new_name(self) -> str:
        return f"{FOLDER}/{unique()}"

    def install(self, staged: str, name: str) -> None:
        """Move a staged file to `name` in one step, over the damaged one."""
        self.store.move([(staged, name)], overwrite=True)
        self.installed.append(name)

    def clear(self) -> None:
        """Remove all staged files, also those that a killed repair left."""
        self.store.delete_tree(FOLDER)
