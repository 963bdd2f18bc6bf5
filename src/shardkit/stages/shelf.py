"""Where planning tasks leave tables for each other: files in the destination's work folder.

A file is a run of sections, each a compressed Arrow stream that is read and checked by itself.
Every attempt of a task writes under a new name, and only the task's result says which counts.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from google_crc32c import value as crc32c

from shardkit.commit.work_files import folder_of, unique
from shardkit.errors import StorageError
from shardkit.sources import base
from shardkit.stages.job import Job
from shardkit.storage import WORK, Access, Store, is_remote, open_store
from shardkit.writing.sinks import sink


class Section(NamedTuple):
    file: str
    start: int
    length: int
    crc32c: int
    rows: int


@dataclass(frozen=True)
class Shelf:
    location: str
    folder: str
    access: Access
    part_images: int  # here, so that every task of a run goes by the same size
    new_folders: tuple[str, ...] = ()  # local ones that only the shelf would leave behind

    @classmethod
    def of(cls, job: Job, version: int) -> Shelf:
        """Return a shelf that commit `version` clears, if the job does not."""
        folder, work = folder_of(f"{version:05d}-{job.id}"), Path(job.dest, WORK)
        above = [] if is_remote(job.dest) else map(str, [work, *work.parents])
        new = tuple(path for path in above if not os.path.lexists(path))
        return cls(job.dest, folder, job.access, base.PART_IMAGES, new)

    @classmethod
    def on_this_machine(cls, work: str) -> Shelf:
        """Return a shelf for work that must not write to the dataset."""
        return cls(tempfile.gettempdir(), f"shardkit-{work}", Access(), base.PART_IMAGES)

    @property
    def piece_rows(self) -> int:
        """How many rows a task takes at once where it is free to choose."""
        return max(1, self.part_images // 4)

    def put(self, tables: Iterable[pa.Table]) -> list[Section]:
        """Store the tables in one new file, a section each."""
        name, sections = f"{self.folder}/{unique()}.arrows", []
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with sink(self._store, name) as file:
            for table in tables:
                stream = pa.BufferOutputStream()
                with pa.ipc.new_stream(stream, table.schema, options=options) as writer:
                    writer.write(table)
                data, start = stream.getvalue().to_pybytes(), file.checksum.bytes
                sections.append(Section(name, start, file.write(data), crc32c(data), len(table)))
        return sections

    def get(self, sections: Iterable[Section]) -> Iterator[pa.Table]:
        sections, options = list(sections), pa.ipc.IpcReadOptions(use_threads=False)
        with closing(self._store.read_ranges(section[:3] for section in sections)) as ranges:
            for section, data in zip(sections, ranges, strict=True):
                if crc32c(data) != section.crc32c:
                    raise StorageError(
                        f"The temporary file {self._store.locate(section.file)} is damaged. Run "
                        "the same command again."
                    )
                yield pa.ipc.open_stream(data, options=options).read_all()

    def joined(self, sections: Iterable[Section]) -> pa.Table:
        return concatenated(self.get(sections))

    def remove(self, sections: Iterable[Section]) -> None:
        self._store.delete(sorted({section.file for section in sections}))

    def clear(self) -> None:
        self._store.delete_tree(self.folder)
        with suppress(OSError):  # only empty folders go, as after a refusal
            for folder in self.new_folders:
                os.rmdir(folder)

    @property
    def _store(self) -> Store:
        return open_store(self.location, self.access)


def concatenated(tables: Iterable[pa.Table]) -> pa.Table:
    """Join tables of which some may lack a column."""
    return pa.concat_tables(tables, promote_options="default")
