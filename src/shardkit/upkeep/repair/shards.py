"""A damaged shard made again: from its own intact records, and from the source for the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import repeat

import pyarrow as pa

from shardkit import images
from shardkit.errors import StorageError
from shardkit.format import example, frames
from shardkit.reading.index import Index
from shardkit.reading.shards import Shards
from shardkit.storage import Unavailable
from shardkit.text import counted, some
from shardkit.upkeep.checks import stored_frames, walk_frames
from shardkit.upkeep.repair.source import CommitSource
from shardkit.upkeep.repair.staging import CannotRebuild, Staging

_DIFFERENT = "no longer giving the stored bytes"


@dataclass(frozen=True)
class ShardRepair:
    """The repair of one shard. `rows` are its rows of the key table, in stored order.

    `index` or `rows` is None if that file is damaged too. One of the two is needed.
    """

    shards: Shards
    number: int
    classes: Sequence[str]
    source: CommitSource
    index: Index | None
    rows: pa.Table | None

    def run(self, staging: Staging) -> None:
        """Install bytes that match the manifest's checksum, or raise CannotRebuild."""
        lost = [row for row, frame in enumerate(self._intact()) if frame is None]
        if self._attempt(staging, lost):
            return
        # The file may be of another pack of the same keys. Without an index its records look
        # intact, so try once more with all of them taken from the source.
        everything = range(self.shards.entries[self.number].records)
        if self.index is None and len(lost) < len(everything):
            with suppress(CannotRebuild):
                if self._attempt(staging, everything):
                    return
        raise CannotRebuild(self._mismatch(self._rows(lost)))

    def _attempt(self, staging: Staging, lost: Sequence[int]) -> bool:
        staged, checksum = staging.write(self._frames(lost))
        if checksum != self.shards.entries[self.number].data:
            staging.store.delete([staged])
            return False
        staging.install(staged, self.shards.name(self.number))
        return True

    def _intact(self) -> Iterator[bytes | memoryview | None]:
        """Yield each record as the damaged file has it, or None where it is lost."""
        store, name = self.shards.store, self.shards.name(self.number)
        if self.index is not None:
            found = store.stat(name)
            yield from stored_frames(self.shards, self.index, found.size if found else 0)
            return
        if self.rows is None:
            raise CannotRebuild(
                "its index and its key table, which say what it held, are damaged too"
            )
        count = 0
        with suppress(StorageError), closing(walk_frames(store, name)) as walked:
            for key, frame in zip(self.rows["key"].to_pylist(), walked, strict=False):
                held = frames.contents_of(frame) if frame else None
                count += 1
                yield frame if held and held.key == key else None
        yield from repeat(None, len(self.rows) - count)

    def _frames(self, lost: Sequence[int]) -> Iterator[bytes]:
        """Yield the whole shard, with the rows that are `lost` made from their source files."""
        needed, obstacles = set(lost), defaultdict[str, list[str]](list)
        with closing(self._from_source(lost, obstacles)) as remade:
            for row, stored in enumerate(self._intact()):
                frame = next(remade) if row in needed else stored
                # Once a file is in the way, go on only so that the error can name all such files.
                if frame is not None and not obstacles:
                    yield bytes(frame)
        if obstacles:
            raise CannotRebuild(self._explain(obstacles))

    def _from_source(
        self, lost: Sequence[int], obstacles: defaultdict[str, list[str]]
    ) -> Generator[bytes | None]:
        rows, names = self._rows(lost), [*self.classes, ""]
        listed = zip(lost, rows["key"].to_pylist(), rows["label"].to_pylist(), strict=True)
        with closing(self.source.records(rows, self.shards.meta_types)) as records:
            for (row, key, label), (verdict, meta) in zip(listed, records, strict=True):
                if isinstance(verdict, images.Accepted):
                    tail = example.tail_of(key.encode(), *verdict[1:4], label, names[label], meta)
                    frame = frames.enclose([verdict.data], [tail], 0).data
                    if self.index is None or self.index.is_intact(row, row + 1, frame):
                        yield frame
                        continue
                reason = verdict.reason if isinstance(verdict, Unavailable) else _DIFFERENT
                obstacles[reason].append(key)
                yield None

    def _rows(self, lost: Sequence[int]) -> pa.Table:
        positions = pa.array(lost, pa.int64())
        if self.rows is not None:
            return self.rows.take(positions)
        if lost and self.shards.meta_types:
            raise CannotRebuild(
                "its key table, which holds the records' meta columns, is damaged too"
            )
        return self.source.stand_in_rows(self.shards.table(self.number).take(positions))

    def _explain(self, obstacles: dict[str, list[str]]) -> str:
        found = "; ".join(
            f"{counted(len(names), 'file')} {reason} ({some(names, 5)})"
            for reason, names in sorted(obstacles.items())
        )
        codecs = self._codec_advice() if _DIFFERENT in obstacles else ""
        moved = ". If the source has moved, give its new place with --source"
        return f"in {self.source.root}, {found}{codecs}{moved * ('missing' in obstacles)}"

    def _mismatch(self, rows: pa.Table) -> str:
        names = rows["key"].to_pylist()
        listed = zip(names, rows["version"].to_pylist(), self.source.stats(names), strict=True)
        touched = [name for name, version, stat in listed if stat and stat.version != version]
        suspects = f"; changed or copied since the pack: {some(touched, 5)}" * bool(touched)
        return (
            f"the files in {self.source.root} give other bytes than the manifest's checksum "
            f"stands for{suspects}{self._codec_advice()}"
        )

    def _codec_advice(self) -> str:
        if not (changes := self.source.other_codecs()):
            return ""
        return f". Converted images need the versions that packed them: {', '.join(changes)}"
