"""From judged images to records with their meta: attach side files, and check that all of it fits.

Boxes and masks describe a picture of one size and orientation. An image whose stored pixels would
not be that picture is skipped, with a reason that stops the pack.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from shardkit.errors import DamagedDataset, StorageError
from shardkit.format import example, frames
from shardkit.format.annotation_columns import (
    BYTES,
    EXPECTED_SIZE,
    GEOMETRY,
    REFERENCE,
    WRONG_SIZE,
    attachments,
)
from shardkit.format.keys import META_PREFIX
from shardkit.images import Accepted, Skipped
from shardkit.options import folder_and_pattern
from shardkit.sources.containers.names import inside_archive
from shardkit.storage import Access, Unavailable
from shardkit.writing.fetching import fetch_rows, is_reachable

Verdict = Accepted | Skipped | Unavailable
Files = dict[str, bytes] | Unavailable  # an image's attachments by name, or why one is not there


def without_versions(rows: pa.Table) -> pa.Table:
    """Return rows whose side files are fetched even if they have been copied or touched."""
    for at, field in enumerate(rows.schema):
        if field.type == REFERENCE:
            listed = [its and its | {"version": 0} for its in rows[at].to_pylist()]
            rows = rows.set_column(at, field, pa.array(listed, REFERENCE))
    return rows


@dataclass(frozen=True)
class Annotator:
    """`root` is the source's, `meta` has the columns' types, and `options` are as recorded."""

    root: str
    access: Access
    meta: Mapping[str, str]
    options: Mapping[str, Any]

    def records(
        self, rows: pa.Table, verdicts: Iterable[Verdict]
    ) -> Generator[tuple[Verdict, bytes]]:
        """Yield each row's last verdict and its encoded meta. It takes one verdict for each row."""
        metas = example.encode_meta_rows(rows, self.meta)
        has_sizes = EXPECTED_SIZE in rows.column_names
        if not has_sizes and not attachments(self.meta):
            yield from zip(verdicts, metas, strict=True)
            return
        sizes = rows[EXPECTED_SIZE].to_pylist() if has_sizes else [None] * len(rows)
        with closing(self.files(rows)) as attached:
            for verdict, meta, size, files in zip(verdicts, metas, sizes, attached, strict=True):
                if not isinstance(verdict, Accepted):
                    yield verdict, b""
                elif isinstance(files, Unavailable):
                    yield files, b""
                else:
                    misfit = self._boxes_misfit(verdict, size) or self._files_misfit(verdict, files)
                    yield misfit or verdict, meta + example.encode_meta(files, self.meta)

    def moved_to(self, root: str) -> Annotator:
        """Return the annotator of a source that has moved, perhaps with its side files too."""
        attach = dict(self.options.get("attach", {}))
        for name, location in attach.items() if root != self.root else ():
            steps = posixpath.relpath(f"/{location}", f"/{self.root}")
            moved = re.sub("^gs:/", "gs://", posixpath.normpath(f"{root}/{steps}"))
            if is_reachable(folder_and_pattern(moved)[0], self.access):
                attach[name] = moved
        return replace(self, root=root, options={**self.options, "attach": attach})

    def files(self, rows: pa.Table) -> Generator[Files]:
        """Yield the attachments of each row, reading ahead."""
        names = [n for n in attachments(self.meta) if META_PREFIX + n in rows.column_names]
        has = {name: rows[META_PREFIX + name].is_valid().to_pylist() for name in names}
        with ExitStack() as stack:
            streams = {n: stack.enter_context(closing(self._fetch(rows, n))) for n in names}
            for row in range(len(rows)):
                files: dict[str, Any] = {n: next(streams[n]) for n in names if has[n][row]}
                yield next((f for f in files.values() if isinstance(f, Unavailable)), files)

    def _fetch(self, rows: pa.Table, name: str) -> Generator[bytes | Unavailable]:
        """Yield one attachment of the rows that have it."""
        rows = rows.filter(rows[META_PREFIX + name].is_valid())
        where = pa.Table.from_struct_array(rows[META_PREFIX + name].combine_chunks())
        if name in self.options.get("attach", ()):
            return self._side_files(where, name)
        return self._stored_files(rows, where, name)

    def _side_files(self, where: pa.Table, name: str) -> Generator[bytes | Unavailable]:
        folder = folder_and_pattern(self.options["attach"][name])[0]
        paths = where["path"].fill_null("")  # a key table that was repaired may have lost one
        wanted = where.select(["size", "version"]).append_column("key", paths)
        if len(where) and (inside := inside_archive(folder, self.access)):
            wanted = self._members(where, folder, inside.archive)
        with closing(fetch_rows(folder, self.access, [wanted])) as files:
            for path, file in zip(paths, files, strict=True):
                if isinstance(file, bytes):
                    yield file
                elif is_reachable(folder, self.access):
                    yield file._replace(detail=f"its {name}, {path}: {file.detail}")
                else:
                    raise StorageError(
                        f"The folder {folder} of --attach is empty or not reachable. Run the same "
                        "command again once it is back: finished work is kept."
                    )

    def _members(self, where: pa.Table, folder: str, archive: str) -> pa.Table:
        """Return the rows that fetch side files from a zip. Without versions, it is read anew."""
        if not where["version"].to_numpy()[where["size"].to_numpy() > 0].all():
            from shardkit.sources.annotations.side_files import in_zip

            where = pa.Table.from_struct_array(in_zip(where["path"], folder, self.access))
        columns = {"start": where["frame_offset"], "span": where["frame_length"]}
        columns |= {"size": where["size"].fill_null(-1), "version": where["version"]}
        return pa.table({**columns, "holder": pa.repeat(archive, len(where))})

    def _stored_files(self, rows: pa.Table, where: pa.Table, name: str) -> Generator[bytes]:
        """Take it from another dataset. The whole frame is read, since that has a checksum."""
        wanted = rows.select(["key", "path"])
        wanted = wanted.append_column("offset", where["frame_offset"])
        wanted = wanted.append_column("size", where["frame_length"])
        wanted = wanted.append_column("version", pa.repeat(0, len(where)))
        with closing(fetch_rows(self.root, self.access, [wanted])) as stored:
            for key, frame in zip(rows["key"], stored, strict=True):
                assert isinstance(frame, bytes)  # a bad range raises
                if not frames.is_intact(frame) or not (contents := frames.contents_of(frame)):
                    raise DamagedDataset(
                        f"The record {key} is damaged. Run `shardkit repair` on its dataset, which "
                        f"is in {self.root}."
                    )
                tail = frame[contents.image_end : -frames.FOOTER_BYTES]
                yield example.decode_meta(tail, {name: BYTES})[name]

    def _boxes_misfit(self, image: Accepted, expected: list[int] | None) -> Skipped | None:
        if expected is None:
            return None
        size, turned, _ = image.reshaped or ((image.width, image.height), False, False)
        if not expected:
            if size != (image.width, image.height):
                return Skipped(GEOMETRY, "it must be shrunk, and its boxes state no image size")
            return self._doubtful_turn(image, "boxes", sized=False) if turned else None
        if tuple(expected) == size:
            return self._doubtful_turn(image, "boxes") if turned else None
        drawn = f"its boxes were drawn on {expected[0]} x {expected[1]} pixels"
        problem, sideways = f"{drawn}, and it has {size[0]} x {size[1]}", size[::-1] == (*expected,)
        if sideways and turned:
            way = "--orientation keep leaves it as they were drawn"
            return Skipped(GEOMETRY, f"{problem} once its EXIF tag has turned it; {way}")
        way = "correct the width and height in the annotations, or use the image that they describe"
        if sideways and self.options["orientation"] == "keep":
            way = "if it has an EXIF tag, leave out --orientation keep"
        return Skipped(WRONG_SIZE, f"{problem}; {way}")

    def _files_misfit(self, image: Accepted, files: Mapping[str, bytes]) -> Skipped | None:
        if not files or not image.reshaped:
            return None
        from shardkit.images.pillow import size_of  # Loads Pillow.

        size = image.reshaped.size
        if size != (image.width, image.height):
            return Skipped(GEOMETRY, "it must be shrunk to be stored, and its attachments cannot")
        for name, data in files.items():
            drawn = size_of(data)
            if drawn == size[::-1] != size and image.reshaped.swapped:
                return Skipped(
                    GEOMETRY,
                    f"its EXIF tag would turn it, and not its {name}; --orientation keep turns "
                    "neither",
                )
            if doubt := self._doubtful_turn(image, name, sized=drawn == size):
                return doubt
        return None

    def _doubtful_turn(self, image: Accepted, what: str, *, sized: bool = True) -> Skipped | None:
        """Only a quarter turn of an oblong shows in the size that annotations were drawn on."""
        assert image.reshaped
        if (sized and image.reshaped.swapped) or self.options.get("drawn_upright"):
            return None
        return Skipped(
            GEOMETRY,
            f"its EXIF tag turns it, and nothing tells which way its {what} must lie; give "
            "--drawn-upright if it was annotated as viewers show it, or --orientation keep if as "
            "the file stores it",
        )
