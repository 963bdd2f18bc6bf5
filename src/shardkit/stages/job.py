"""A pack as the user asked for it, and as it stands against the destination."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Protocol

from xxhash import xxh3_64_hexdigest

from shardkit.dataset.splits import Split
from shardkit.errors import UsageError
from shardkit.options import PackOptions, split_name
from shardkit.sources.containers.spool import Spool
from shardkit.storage import WORK, Access, Store, canonical, open_store

if TYPE_CHECKING:
    import pyarrow as pa

    from shardkit.sources.base import Source
    from shardkit.stages.summary import Summary

Location = str | os.PathLike[str]


class Table(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


@dataclass(frozen=True)
class Job:
    sources: tuple[str, ...]  # none when a Beam pipeline supplies the rows
    dest: str
    options: PackOptions
    table: pa.Table | None = field(default=None, compare=False)  # in place of `sources`
    views: Mapping[str, Split] | None = field(default=None, compare=False)  # by their new splits
    rows: Iterator[Any] | None = field(default=None, compare=False)  # with images as bytes
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # A field, so that it is pickled: that is how a process learns that it is a worker.
    access: Access = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "access", self.options.access)

    @classmethod
    def of(cls, source: Any, dest: Location, options: Mapping[str, Any]) -> Job:
        """Check the arguments of `pack`, without reading anything."""
        if (views := _views_in(source)) and isinstance(dest, str | os.PathLike):
            return cls(
                _described(views), canonical(dest), PackOptions.from_keywords(options), views=views
            )
        if type(source).__name__ == "LazyFrame":  # Polars
            source = source.collect()
        if hasattr(source, "__arrow_c_stream__") and isinstance(dest, str | os.PathLike):
            checked, table = PackOptions.from_keywords(options), _arrow_table(source)
            if checked.image_root or not _has_images(table, checked.image_column or "image"):
                return cls((), canonical(dest), checked, table)
            source = (row for batch in table.to_batches(64) for row in batch.to_pylist())
        several = isinstance(source, Iterable) and not isinstance(source, str | bytes | os.PathLike)
        rest = iter(source if several else [source])
        if not (given := list(islice(rest, 1))):
            raise UsageError("No source was given.")
        if several and _is_row(given[0]) and isinstance(dest, str | os.PathLike):
            checked = PackOptions.from_keywords(options)
            return cls((), canonical(dest), checked, rows=chain(given, rest))
        given += rest
        for location in (*given, dest):
            if not isinstance(location, str | os.PathLike):
                raise UsageError(f"SOURCE and DEST are paths or gs:// URLs, not {location!r}.")
        sources = tuple(dict.fromkeys(canonical(location) for location in given))
        return cls(sources, canonical(dest), PackOptions.from_keywords(options))

    @property
    def store(self) -> Store:
        return open_store(self.dest, self.access)

    def spool(self, version: int) -> Spool | None:
        """Return temporary storage that lasts until commit `version`, unless the run only reads.

        A rerun of the same command gets the same folder, and so goes on where the last one ended.
        """
        if self.options.dry_run or (version > 1 and not self.options.append):
            return None
        digest = xxh3_64_hexdigest(ascii(self.sources).encode())
        return Spool(self.dest, f"{WORK}/{version:05d}-{digest}", self.access)


def _views_in(source: Any) -> dict[str, Split] | None:
    """Return a split or several, as in {"train": rest, "val": held_out}, by their names."""
    if isinstance(source, Split):
        return {source.name: source}
    if not isinstance(source, Mapping) or not all(isinstance(v, Split) for v in source.values()):
        return None
    views = {split_name(name, "SOURCE"): view for name, view in source.items()}
    if len(views) < len(source):
        raise UsageError(f"SOURCE names a split twice: {', '.join(source)}.")
    return views


def _described(views: Mapping[str, Split]) -> tuple[str, ...]:
    """Name views for the manifest, such that two views of one dataset are different sources."""
    names = (
        f"{origin.store.url} as {view.contents.identity.split}"
        for view in views.values()
        for origin in view.contents.origins
    )
    return tuple(dict.fromkeys(names))


def _is_row(item: Any) -> bool:
    plain = isinstance(item, Mapping | bytes | bytearray | memoryview)
    return plain or hasattr(item, "_asdict") or is_dataclass(item)


def _has_images(table: pa.Table, column: str) -> bool:
    return column in table.column_names and "binary" in str(table[column].type)


def _arrow_table(source: Any) -> pa.Table:
    import pyarrow as pa

    try:
        if hasattr(source, "iterrows"):  # pandas, where a column may hold Path objects
            source = source.apply(_paths_as_text)
        return pa.table(source)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UsageError(
            f"The source cannot be read as a table: {'; '.join(map(str, error.args))}. Give a "
            "table with named columns of one type each, and paths as text."
        ) from None


def _paths_as_text(column: Any) -> Any:
    if column.dtype != object or not any(isinstance(value, os.PathLike) for value in column):
        return column
    return column.map(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)


@dataclass(frozen=True)
class Run:
    """What each stage hands to the next. It is small, whatever the size of the source."""

    job: Job
    options: PackOptions  # the job's, completed from the manifest
    source: Source
    version: int  # of the commit that this run would make
    request: dict[str, Any]  # all that decides the bytes; an unfinished plan must match it
    handed_on: dict[str, Any] = field(default_factory=dict)  # options that a repack passes on
    started: float = field(default_factory=time.time)
    plan: str | None = None  # the id, once there is a plan to carry out
    reading: dict[str, Any] = field(default_factory=dict)  # how the plan stage read the source
    summary: Summary | None = None  # set if there is nothing to write
    spool: Spool | None = None  # for images that cannot be read in place

    def notices(self) -> list[str]:
        """Return what to say before the listing, such as the temporary storage that it needs."""
        containers = getattr(self.source, "containers", None)
        return list(containers.notices()) if containers and not self.plan else []
