"""Reading a container from start to end, and inflating it within a limit if it is compressed."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from shardkit.errors import ShardkitError
from shardkit.format import frames
from shardkit.storage import Access, open_file
from shardkit.text import format_size

MAX_INFLATION = 200  # times a compressed file's size, beyond the first FREE_BYTES
FREE_BYTES = 10**9

_BLOCK_BYTES = 1 << 20
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def damaged(location: str, fault: str) -> ShardkitError:
    return ShardkitError(
        f"{location} is cut short, damaged or not what its name says: {fault}. Copy or download "
        "it again."
    )


def open_container(location: str, access: Access) -> BinaryIO:
    store, name = open_file(location, access)
    return store.open(name)


def is_compressed(head: bytes) -> bool:
    # The length of a first TFRecord may look like the signature of gzip.
    return head.startswith(tuple(_OPENERS)) and not starts_frame(head)


def starts_frame(head: bytes) -> bool:
    return head.startswith(frames.header(int.from_bytes(head[:8], "little")))


class Window(io.RawIOBase):
    """The next `size` bytes of a stream, or all of it."""

    def __init__(self, stream: Any, size: int = 1 << 63) -> None:
        self._stream, self._size, self.position = stream, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), self._size - self.position))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def buffered(self) -> io.BufferedReader[Any]:
        return io.BufferedReader(self, _BLOCK_BYTES)


class _Inflated(Window):
    """Stops a small file that would inflate until the disk is full."""

    def __init__(self, stream: Any, source: Window, location: str) -> None:
        super().__init__(stream)
        self._source, self._location = source, location

    def readinto(self, buffer: Any) -> int:
        if self.position > FREE_BYTES + MAX_INFLATION * self._source.position:
            raise ShardkitError(
                f"The first {format_size(self._source.position)} of {self._location} inflate to "
                f"{format_size(self.position)}, and the limit is {format_size(FREE_BYTES)} plus "
                f"{MAX_INFLATION} times the compressed size. If the file is sound, decompress it "
                "and give the result."
            )
        return super().readinto(buffer)


@contextmanager
def inflated(stream: io.BufferedReader[Any], location: str) -> Iterator[io.BufferedReader[Any]]:
    """Yield the content of a stream that `is_compressed`. Its checksum is checked at the end."""
    head, source = stream.peek(16), Window(stream)
    opener = next(opener for magic, opener in _OPENERS.items() if head.startswith(magic))
    try:
        with opener(source) as content:
            yield _Inflated(content, source, location).buffered()
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the disk failed, and not the decompression
            raise
        raise damaged(location, str(error).rstrip(".")) from None
