"""What a loader asks of the records that it serves, and the form in which it gets them.

The order of an epoch is arithmetic on record *numbers*, from 0 up. Anything that can describe
itself as spans and fetch records by number can be loaded: a stored split, or a view of some.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from threading import Event
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardkit.format.example import decode_meta
from shardkit.loading.hashing import Numbers
from shardkit.loading.state import Identity
from shardkit.storage import Traffic

T = TypeVar("T")


class Span(NamedTuple):
    """Records with consecutive numbers that lie together in storage: usually one shard."""

    records: int
    bytes: int
    commit: int = 0  # spans that were shuffled together when they were packed share this number


def mean_record_bytes(spans: Sequence[Span]) -> int:
    return sum(span.bytes for span in spans) // max(1, sum(span.records for span in spans))


def compact(numbers: NDArray[Any]) -> NDArray[Any]:
    """Return record numbers in four bytes each, if they fit."""
    return numbers.astype(np.uint32 if numbers.max(initial=0) < (1 << 32) - 1 else np.int64)


def places_in(rising: NDArray[Any], numbers: Any) -> Numbers:
    """Return how many of `rising` lie below each number, without making a wider copy of them."""
    limit = np.iinfo(rising.dtype).max
    return rising.searchsorted(
        np.minimum(np.asarray(numbers, np.int64), limit).astype(rising.dtype)
    )


def spans_of(spans: Sequence[Span], members: range | NDArray[Any]) -> list[Span]:
    """Return the spans of some of the records, each taken to be of its span's mean size."""
    bounds = np.cumsum([0, *(span.records for span in spans)])
    if isinstance(members, range):
        counts = np.diff(bounds.clip(members.start, members.stop))
    else:
        counts = np.diff(places_in(members, bounds))
    return [
        Span(count, span.bytes * count // span.records, span.commit)
        for span, count in zip(spans, counts.tolist(), strict=True)
        if count
    ]


class Group(NamedTuple):
    """Records that share a number of draws evenly."""

    members: range | NDArray[Any]  # rising
    draws: int


class Weights(Protocol):
    def groups(self, seed: int, epoch: int) -> list[Group]:
        """Return groups whose draws add up to the number of all records."""


@dataclass(slots=True, eq=False)
class Rows:
    """Records as columns, with their images still encoded."""

    keys: list[str]
    images: list[bytes]
    # As stored until a batch needs it, because decoded lists take up to 30 times the memory.
    meta: list[bytes | dict[str, Any]]
    labels: Numbers  # -1 for none
    widths: Numbers
    heights: Numbers
    damage: dict[int, str]  # what is wrong with the rows that could not be read

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        starts = accumulate(map(len, parts), initial=0)
        return cls(
            list(chain.from_iterable(part.keys for part in parts)),
            list(chain.from_iterable(part.images for part in parts)),
            list(chain.from_iterable(part.meta for part in parts)),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.widths for part in parts]),
            np.concatenate([part.heights for part in parts]),
            {
                start + row: why
                for part, start in zip(parts, starts, strict=False)
                for row, why in part.damage.items()
            },
        )

    def take(self, rows: Numbers) -> Rows:
        picks, damage = rows.tolist(), self.damage
        return Rows(
            [self.keys[pick] for pick in picks],
            [self.images[pick] for pick in picks],
            [self.meta[pick] for pick in picks],
            self.labels[rows],
            self.widths[rows],
            self.heights[rows],
            damage and {row: damage[pick] for row, pick in enumerate(picks) if pick in damage},
        )

    def decoded_meta(self, types: Mapping[str, str]) -> list[dict[str, Any]]:
        if not types:
            return [{} for _ in self.meta]
        return [decode_meta(m, types) if isinstance(m, bytes) else dict(m) for m in self.meta]


@dataclass(frozen=True)
class Reading:
    """How one loop reads."""

    ahead: int  # bytes that may be in flight
    readers: int  # processes that share the epoch
    skip_damage: bool  # report damaged records in `Rows.damage`, rather than raise
    traffic: Traffic
    stopped: Event  # set once the trainer has left the loop
    # Images may come as memoryviews. Copying a photo holds the GIL longer than all else it needs.
    borrow: bool = False
    density: float = 1  # the share of the stored records that the epoch asks for


class Records(Protocol):
    @property
    def identity(self) -> Identity:
        """What a saved state must name."""

    @property
    def spans(self) -> Sequence[Span]:
        """All the records, in the order of their numbers. No span is empty."""

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def meta_types(self) -> Mapping[str, str]: ...

    @property
    def multi_label(self) -> bool:
        """Whether each record's classes are listed in its meta column `labels`."""

    @property
    def weights(self) -> Weights | None:
        """How often the records are drawn in an epoch. None means each once."""

    def read(self, windows: Iterable[Numbers], reading: Reading) -> Generator[Rows]:
        """Yield the records of each window, whose numbers are distinct and rising."""


def fork(items: Iterator[T], count: int) -> list[Iterator[T]]:
    """Like `itertools.tee`, which would keep dozens of windows after all sides are past them."""
    queues: list[deque[T]] = [deque() for _ in range(count)]

    def branch(own: deque[T]) -> Iterator[T]:
        while True:
            if not own:
                if (item := next(items, None)) is None:
                    return
                for queue in queues:
                    queue.append(item)
            yield own.popleft()

    return [branch(queue) for queue in queues]
