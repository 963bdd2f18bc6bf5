"""Reading a container from start to end, and inflating it within a limit if it is compressed."""

from __future__ import annotations

import bz2
import io
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO

from shardkit.errors import ShardkitError
from shardkit.format import frames
from shardkit.storage import Access, open_file
from shardkit.storage.threads import run_ahead
from shardkit.text import format_size

MAX_INFLATION = 200  # times a compressed file's size, beyond the first FREE_BYTES
FREE_BYTES = 10**9

_BLOCK_BYTES = 1 << 20
_INFLATED_BYTES = 16 << 20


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
    return head.startswith(tuple(_INFLATERS)) and not starts_frame(head)


def starts_frame(head: bytes) -> bool:
    return head.startswith(frames.header(int.from_bytes(head[:8], "little")))


class Window(io.RawIOBase):
    """The next `size` bytes of a stream, or all of it."""

    def __init__(self, stream: Any, size: int = 1 << 62) -> None:
        self._stream, self._size, self.position = stream, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(memoryview(buffer)[: self._size - self.position])
        self.position += count
        return count

    def buffered(self) -> io.BufferedReader[Any]:
        return io.BufferedReader(self, _BLOCK_BYTES)


class _Blocks(io.RawIOBase):
    """A stream of blocks, none of them empty."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


@contextmanager
def inflated(stream: io.BufferedReader[Any], location: str) -> Iterator[io.BufferedReader[Any]]:
    """Yield the content of a stream that `is_compressed`. Its checksum is checked at the end."""
    # A thread inflates while this one reads the members.
    with closing(run_ahead(_checked_blocks(stream, location))) as blocks:
        yield io.BufferedReader(_Blocks(blocks), _BLOCK_BYTES)


def _checked_blocks(stream: io.BufferedReader[Any], location: str) -> Generator[bytes]:
    """Stops a small file that would inflate until the disk is full."""
    head, source, size = stream.peek(16), Window(stream), 0
    inflate = next(inflate for magic, inflate in _INFLATERS.items() if head.startswith(magic))
    try:
        for block in inflate(source):
            if (size := size + len(block)) > FREE_BYTES + MAX_INFLATION * source.position:
                raise ShardkitError(
                    f"The first {format_size(source.position)} of {location} inflate to "
                    f"{format_size(size)}, and the limit is {format_size(FREE_BYTES)} plus "
                    f"{MAX_INFLATION} times the compressed size. If the file is sound, decompress "
                    "it and give the result."
                )
            yield block
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the disk failed, and not the decompression
            raise
        raise damaged(location, str(error).rstrip(".")) from None


def _gunzipped(source: Any) -> Iterator[bytes]:
    """`gzip` works 8 KB at a time, and would wait for the interpreter's lock after each."""
    data = b""
    # Streams may follow each other, and zeros may follow the last.
    while data or (data := source.read(_BLOCK_BYTES)):
        if not (data := data.lstrip(b"\0")):
            continue
        stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
        while not stream.eof:
            data = data or source.read(_INFLATED_BYTES // 4)
            if block := stream.decompress(data, _INFLATED_BYTES):
                yield block
            elif not data and not stream.eof:
                raise EOFError("it ends in the middle of its compressed data")
            data = stream.unused_data if stream.eof else stream.unconsumed_tail


def _blocks_of(opener: Any, source: Any) -> Iterator[bytes]:
    return iter(partial(opener(source).read, _BLOCK_BYTES), b"")


_INFLATERS: dict[bytes, Callable[[Any], Iterator[bytes]]] = {
    b"\x1f\x8b\x08": _gunzipped,
    b"\xfd7zXZ": partial(_blocks_of, lzma.open),
    **{b"BZh%d1AY&SY" % level: partial(_blocks_of, bz2.open) for level in range(1, 10)},
}
