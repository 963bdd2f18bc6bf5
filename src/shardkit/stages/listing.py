"""The list stage. A listing stays in memory while it is small, and otherwise goes on the shelf."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from shardkit.sources import columns
from shardkit.sources.base import Divisible, Source
from shardkit.stages.job import Run
from shardkit.stages.shelf import Section, Shelf
from shardkit.storage.threads import bundles


class Piece(NamedTuple):
    """As much of a listing as one task takes, on the shelf."""

    sections: list[Section]
    outline: list[Section]  # if the source is Divisible


Listing: TypeAlias = pa.Table | Piece


def listing_parts(run: Run, count: int) -> list[Any]:
    """Return nothing when a stored plan makes listing needless."""
    return [] if run.plan else run.source.parts(count)


def scan(source: Source, parts: Sequence[Any]) -> Iterator[pa.Table]:
    for part in parts:
        yield from source.scan(part) if isinstance(source, Divisible) else [source.list_part(part)]


def size_of(listing: Listing) -> int:
    return sum(s.rows for s in listing.sections) if isinstance(listing, Piece) else len(listing)


def gathered(source: Source, listings: Iterable[Listing], shelf: Shelf) -> list[Listing]:
    """Return the listings as they are, or all on the shelf if they are more than one part."""
    held: list[Listing] = []
    rest, rows = iter(listings), 0
    for listing in rest:
        held.append(listing)
        if not is_small(source, rows := rows + size_of(listing), shelf):
            return list(shelved(source, chain(drained(held), rest), shelf))
    return held


def is_small(source: Source, rows: int, shelf: Shelf) -> bool:
    """Say whether a listing of this many rows is read whole, in one task."""
    return not isinstance(source, Divisible) or (rows <= shelf.part_images and not source.large)


def shelved(source: Source | None, listings: Iterable[Listing], shelf: Shelf) -> list[Piece]:
    pieces = []

    def tables() -> Iterator[pa.Table]:
        for listing in listings:
            if isinstance(listing, Piece):
                pieces.append(listing)
            else:
                yield from columns.slices(listing, shelf.piece_rows) if len(listing) else [listing]

    for bundle in bundles(tables(), len, shelf.piece_rows, shelf.piece_rows):
        outline: list[pa.Table] = []
        if isinstance(source, Divisible):
            outline = [source.outline(pa.concat_tables(bundle))]
        sections = shelf.put([*bundle, *outline])
        pieces.append(Piece(sections[: len(bundle)], sections[len(bundle) :]))
    return pieces


def tables_of(listings: list[Listing], shelf: Shelf) -> Iterator[pa.Table]:
    """Yield every table, and empty the list on the way."""
    sections = [s for one in listings if isinstance(one, Piece) for s in one.sections]
    yield from (one for one in drained(listings) if not isinstance(one, Piece))
    yield from shelf.get(sections) if sections else ()


def drained(listings: list[Listing]) -> Iterator[Listing]:
    """Take each out of the list, so that its memory is free once it has been used."""
    while listings:
        yield listings.pop(0)
