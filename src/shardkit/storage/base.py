"""What shardkit asks of a file system or an object store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa

    from shardkit.storage.excerpts import Excerpt, Parts

WORK = ".shardkit"
REMOTE_READ_BYTES = 8 << 20  # large enough that a request's latency and price hardly count

Wanted = tuple[str, int, int]
"""A source file to fetch: its escaped name, and the size and version that the listing gave."""

Range = tuple[str, int, int]
"""A name, a first byte and a length."""


@dataclass(frozen=True)
class Access:
    """How to sign in to Cloud Storage. Local disk ignores it."""

    anonymous: bool = False
    billing_project: str | None = None


class Stat(NamedTuple):
    size: int
    version: int  # the generation, or the modification time in nanoseconds


class Unavailable(NamedTuple):
    """Why a listed file cannot be had, now or on another try."""

    reason: str  # "missing", "changed" or "unreadable"
    detail: str


class Store(ABC):
    """The files under one folder or prefix. Names are relative to it, with `/`.

    A store can be pickled, shared by threads and used after a fork. Failures are StorageErrors.
    Every write is durable when it returns.
    """

    url: str
    remote: bool

    def locate(self, name: str) -> str:
        """Return the full path or URL, for a message or for another library."""
        return f"{self.url.removesuffix('/')}/{name}" if name else self.url

    # Reading

    @abstractmethod
    def stat(self, name: str) -> Stat | None:
        """Return None unless `name` is a file."""

    @abstractmethod
    def children(self, folder: str = "", limit: int | None = None) -> list[str]:
        """Return up to `limit` names directly in `folder`; those of folders end in `/`.

        A folder that does not exist has none.
        """

    @abstractmethod
    def files(self, folder: str, *, recursive: bool = True) -> dict[str, Stat]:
        """Return the files under `folder` by their names in the store. Not for sources."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return the whole file. Raises NotFound."""

    @abstractmethod
    def read_versioned(self, name: str) -> tuple[bytes, int]:
        """Return the whole file and a token for `replace`. Raises NotFound."""

    @abstractmethod
    def range_reader(self, name: str) -> Callable[[int, int], bytes]:
        """Return `read(start, length)`, which gives fewer bytes only at the file's end.

        It may hold a file descriptor until it is dropped. Either call can raise NotFound.
        """

    @abstractmethod
    def read_ranges(self, ranges: Iterable[Range], *, ahead: int = 64 << 20) -> Generator[bytes]:
        """Yield each range in order, fetching up to `ahead` bytes early.

        A range is short only at its file's end. NotFound is raised in that range's turn.
        """

    @abstractmethod
    def read_excerpts(
        self, excerpts: Iterable[Excerpt], *, ahead: int = 64 << 20
    ) -> Generator[Parts]:
        """Like `read_ranges`, but check each range and yield the parts wanted of it."""

    @abstractmethod
    def stream(self, name: str, size: int) -> Generator[bytes | memoryview]:
        """Yield up to `size` bytes in blocks, from storage itself where a cache can be avoided.

        A block is valid until the next is taken. Raises NotFound.
        """

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Open a seekable file that reads only what is asked of it. Raises NotFound."""

    # Writing

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Publish all of `data` or none of it. Raises Conflict if `name` is taken.

        After any error, Conflict included, the write may have landed: read back to learn.
        """

    @abstractmethod
    def replace(self, name: str, data: bytes, token: int) -> None:
        """Like `create`, but over the content that `token` came with, and only over that."""

    @abstractmethod
    def writer(self, name: str) -> AbstractContextManager[Callable[[bytes], object]]:
        """Stream a file under a name that no one else uses or reads until this returns.

        Yields `write(data)`. If the block raises, no file is left.
        """

    @abstractmethod
    def move(self, pairs: Sequence[tuple[str, str]], *, overwrite: bool = False) -> None:
        """Rename each (source, target) atomically. Several callers may run the same moves.

        A pair whose source is gone and whose target exists is done already. Raises NotFound if
        both are gone, and Conflict, unless `overwrite`, if the target holds something else.
        """

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Remove these files, where they exist."""

    @abstractmethod
    def delete_tree(self, folder: str) -> None:
        """Remove a folder and all in it, if it exists."""

    # Sources. Names in and out are escaped (see `names`), except `folder`.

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
