"""What shardkit asks of a file system or an object store.

A backend gives nine primitives, each one step that a crash cannot leave half done (but see
`rename`): `stat`, `entries`, `read_versioned`, `range_reader` and `open` read; `put`, `writer`,
`rename` and `remove` write. Every other change to storage is plain code over those, here, so it
behaves alike everywhere and a test can cut it at every step.

Bulk reading is left to the backend too (`_read_ahead`, `stream`, `scan` and `fetch`). It changes
nothing, and what makes it fast has nothing in common: a disk wants few threads and hints to the
kernel, and a bucket wants a hundred requests in flight.
"""

from __future__ import annotations

import copy
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Self, TypeVar

from google_crc32c import extend

from shardkit.errors import Conflict, NotFound
from shardkit.storage.traffic import Traffic

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")

WORK = ".shardkit"
REMOTE_READ_BYTES = 8 << 20  # large enough that a request's latency and price hardly count

Wanted = tuple[str, int, int]
"""A source file to fetch: its escaped name, and the size and version that the listing gave."""

Range = tuple[str, int, int]
"""A name, a first byte and a length."""


@dataclass(frozen=True)
class Access:
    """How to sign in to Cloud Storage. Local disk ignores it.

    A process that unpickles one from another process, alone or inside a store or a task, learns
    from it that it is a worker (see `is_worker`).
    """

    anonymous: bool = False
    billing_project: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_access, (self.anonymous, self.billing_project, _INTERPRETER, os.getpid())


_INTERPRETER = os.urandom(8)  # two containers can have the same process id
_is_worker = False


def _receive_access(anonymous: bool, project: str | None, *sender: object) -> Access:
    global _is_worker
    _is_worker |= sender != (_INTERPRETER, os.getpid())
    return Access(anonymous, project)


def is_worker() -> bool:
    """Whether another process gave this one its work, so that no user waits for a quick error."""
    return _is_worker


class Stat(NamedTuple):
    size: int
    version: int  # the generation, or the modification time in nanoseconds


class Unavailable(NamedTuple):
    """Why a listed file cannot be had, now or on another try."""

    reason: str  # "missing", "changed" or "unreadable"
    detail: str


class Excerpt(NamedTuple):
    """A range of a file that is checked whole against a running CRC32C, and the parts wanted."""

    name: str
    start: int
    length: int
    crc_before: int  # of the file up to the range
    crc_after: int
    offsets: Sequence[int]  # of the parts in the file: in order, apart, and within the range
    sizes: Sequence[int]
    borrow: bool = False  # give the parts as views of the range, not as copies

    def cut(self, data: bytes) -> Parts:
        """Check and slice the bytes that were read for this range."""
        intact = len(data) == self.length and extend(self.crc_before, data) == self.crc_after
        base, pairs = self.start, zip(self.offsets, self.sizes, strict=True)
        whole: Any = memoryview(data) if self.borrow else data
        parts = [whole[(start := at - base) : start + size] for at, size in pairs]
        return Parts(parts, None if intact else data)


class Parts(NamedTuple):
    contents: list[bytes]
    suspect: bytes | None  # all that was read, if it is short or fails the checksum


Span = TypeVar("Span", Range, Excerpt)


class Store(ABC):
    """The files under one folder or prefix. Names are relative to it, with `/`.

    A store can be pickled, shared by threads and used after a fork. Failures are StorageErrors.
    Every write but a bare `rename` or a removal is durable when it returns.
    """

    url: str
    remote: bool
    traffic: Traffic | None = None

    def metered(self, traffic: Traffic) -> Self:
        """Return a view of this store, over the same connections, whose reads add to `traffic`."""
        view = copy.copy(self)
        view.traffic = traffic
        return view

    def locate(self, name: str) -> str:
        """Return the full path or URL, for a message or for another library."""
        return f"{self.url.removesuffix('/')}/{name}" if name else self.url

    # The primitives

    @abstractmethod
    def stat(self, name: str) -> Stat | None:
        """Return None unless `name` is a file."""

    @abstractmethod
    def entries(
        self, folder: str, *, recursive: bool = False, limit: int | None = None
    ) -> dict[str, Stat | None]:
        """List `folder` by names in the store, each with its Stat if that costs nothing more.

        Names of folders end in `/`. A recursive listing takes in the folder itself and follows no
        link below it. A listing may end after `limit` names. A folder that does not exist has none.
        """

    @abstractmethod
    def read_versioned(self, name: str) -> tuple[bytes, int]:
        """Return the whole file and a token for `replace`. Raises NotFound."""

    @abstractmethod
    def range_reader(self, name: str) -> Callable[[int, int], bytes]:
        """Return `read(start, length)`, which gives fewer bytes only at the file's end.

        It may hold a file descriptor until it is dropped. Either call can raise NotFound.
        """

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Open a seekable file that reads only what is asked of it. Raises NotFound."""

    @abstractmethod
    def put(self, name: str, data: bytes, token: int | None) -> None:
        """Publish all of `data` or none of it, over the content that `token` came with.

        None means over no file. Raises Conflict if anything else is there. After any error,
        Conflict included, the write may have landed: read back to learn.
        """

    @abstractmethod
    def writer(self, name: str) -> AbstractContextManager[Callable[[bytes], object]]:
        """Stream a file under a name that no one else uses or reads until this returns.

        Yields `write(data)`. If the block raises, no file is left.
        """

    @abstractmethod
    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        """Give a file another name. Raises NotFound, or Conflict if `target` is taken.

        Some servers copy and then delete, so after any error the file may have both names.
        """

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file if it exists, or a folder (its name ends in `/`) if it is empty."""

    # Plain code over the primitives

    def children(self, folder: str = "", limit: int | None = None) -> list[str]:
        """Return up to `limit` names directly in `folder`; those of folders end in `/`."""
        prefix = f"{folder}/" if folder else ""
        names = self.entries(folder, limit=limit)
        return sorted(name.removeprefix(prefix) for name in names)[:limit]

    def files(self, folder: str, *, recursive: bool = True) -> dict[str, Stat]:
        """Return the files under `folder` by their names in the store. Not for sources."""
        return {
            name: found
            for name, listed in sorted(self.entries(folder, recursive=recursive).items())
            if name and not name.endswith("/") and (found := listed or self.stat(name))
        }

    def read(self, name: str) -> bytes:
        """Return the whole file. Raises NotFound."""
        return self.read_versioned(name)[0]

    def create(self, name: str, data: bytes) -> None:
        """Publish all of `data` or none of it. Raises Conflict if `name` is taken. See `put`."""
        self.put(name, data, None)

    def replace(self, name: str, data: bytes, token: int) -> None:
        """Like `create`, but over the content that `token` came with, and only over that."""
        self.put(name, data, token)

    def move(
        self,
        pairs: Sequence[tuple[str, str]],
        *,
        overwrite: bool = False,
        checksums: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        """Rename each (source, target). The same moves may be run again, or by several callers.

        A pair is done already if its source is gone and its target exists. If both exist, and the
        target has the size and CRC32C that `checksums` gives for it (by default, the source's),
        only the source is left to remove. Raises NotFound if both are gone, and Conflict, unless
        `overwrite`, if the target holds something else.
        """

        def move_one(pair: tuple[str, str]) -> None:
            source, target = pair
            try:
                self.rename(source, target, overwrite=overwrite)
            except (NotFound, Conflict):
                self._finish_move(source, target, (checksums or {}).get(target))

        self._for_each(move_one, pairs)
        self._sync({target.rpartition("/")[0] for _, target in pairs})

    def _finish_move(self, source: str, target: str, expected: tuple[int, int] | None) -> None:
        """Another caller may have moved it or half moved it, or a try whose reply was lost."""
        expected = expected or self.checksum(source)
        if self.stat(source) is None:
            if self.stat(target) is None:
                raise NotFound(f"{self.locate(source)} does not exist.")
        elif self.checksum(target) == expected:
            self.delete([source])
        else:
            raise Conflict(f"{self.locate(target)} exists already.")

    def checksum(self, name: str) -> tuple[int, int] | None:
        """Return a file's size and CRC32C, or None if there is no such file."""
        if (found := self.stat(name)) is None:
            return None
        size = crc = 0
        try:
            with closing(self.stream(name, found.size)) as blocks:
                for block in blocks:
                    size, crc = size + len(block), extend(crc, block)
        except NotFound:
            return None
        return size, crc

    def delete(self, names: Sequence[str]) -> None:
        """Remove these files, where they exist."""
        self._for_each(self.remove, names)

    def delete_tree(self, folder: str) -> None:
        """Remove a folder and all in it, if it exists. What is written meanwhile may stay."""
        # Backwards, each folder comes after what is in it.
        self._for_each(self.remove, sorted(self.entries(folder, recursive=True), reverse=True))

    def _for_each(self, action: Callable[[T], None], items: Iterable[T]) -> None:
        """Run independent steps. A bucket runs them side by side."""
        for item in items:
            action(item)

    def _sync(self, folders: Iterable[str]) -> None:  # noqa: B027 - a bucket has nothing to do
        """Make the renames into these folders durable, once for all of them."""

    # Reading ahead

    def read_ranges(self, ranges: Iterable[Range], *, ahead: int = 64 << 20) -> Generator[bytes]:
        """Yield each range in order, fetching up to `ahead` bytes early.

        A range is short only at its file's end. NotFound is raised in that range's turn.
        """
        return self._read_ahead(lambda _, data: data, ranges, ahead)

    def read_excerpts(
        self, excerpts: Iterable[Excerpt], *, ahead: int = 64 << 20
    ) -> Generator[Parts]:
        """Like `read_ranges`, but check each range and yield the parts wanted of it."""
        return self._read_ahead(Excerpt.cut, excerpts, ahead)

    @abstractmethod
    def _read_ahead(
        self, finish: Callable[[Span, bytes], T], spans: Iterable[Span], ahead: int
    ) -> Generator[T]:
        """Yield `finish(span, its bytes)` for each span in order, with the work done in threads."""

    @abstractmethod
    def stream(self, name: str, size: int) -> Generator[bytes | memoryview]:
        """Yield up to `size` bytes in blocks, from storage itself where a cache can be avoided.

        A block is valid until the next is taken. Raises NotFound.
        """

    # Sources. Names in and out are escaped (see `escape_name`), except `folder`.

    @abstractmethod
    def scan_parts(self, folder: str, count: int) -> list[Any]:
        """Divide the listing of `folder` for about `count` workers. The parts can be pickled."""

    @abstractmethod
    def scan(self, part: Any) -> Iterator[pa.RecordBatch]:
        """List one part, at any depth and in any order, as batches of `listing.SCHEMA`."""

    @abstractmethod
    def fetch(self, wanted: Iterable[Wanted]) -> Generator[bytes | Unavailable]:
        """Yield each file in order, reading ahead, if it is still as listed.

        A version of 0 accepts any version of that size. A failure that may pass is raised.
        """


_LOOKS_ESCAPED = re.compile(rb"\\(?=x(?:5c|[89a-f][0-9a-f]))")
_ESCAPE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")


def escape_name(raw: bytes) -> str:
    r"""Return a file's name as UTF-8 text, reversibly.

    A byte that is not UTF-8 becomes `\xe9`. A backslash that would read as such an escape becomes
    `\x5c`. Every other name is unchanged.
    """
    if b"\\" in raw:
        raw = _LOOKS_ESCAPED.sub(rb"\\x5c", raw)
    return raw.decode("utf-8", "backslashreplace")


def unescape_name(name: str) -> bytes:
    if "\\" not in name:
        return name.encode()
    return _ESCAPE.sub(lambda match: bytes.fromhex(match[1].decode()), name.encode())
