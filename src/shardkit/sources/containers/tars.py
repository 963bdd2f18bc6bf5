"""A tar, plain or compressed, read once from start to end. A tar in it is a folder of its name.

Headers are parsed here, because `tarfile` spends longer on each than the rest of a pack spends on
a thumbnail, and takes a tar that was cut at a header, or damaged in one, for a tar that ends there.
The layouts are those of POSIX (ustar and pax) and of GNU tar.
"""

from __future__ import annotations

import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.sources.containers import names
from shardkit.sources.containers.members import LINK, Member, Reading
from shardkit.sources.containers.streams import (
    Window,
    damaged,
    inflated,
    is_compressed,
    open_container,
)
from shardkit.storage import escape_name, listing

SIDE_FILES = (".cls", ".txt", ".json")  # of webdataset
MAX_TEXT_BYTES = 1 << 20  # of a side file or an extended header
MAX_DEPTH = 3  # of tars in tars
MAX_PADDING = 4 << 20  # zeros after the last member; GNU tar writes about 10 KB of them

_BLOCK = 512
_SPACES = 8 * ord(" ")
_ZEROS = bytes(_BLOCK)
_FILES, _HARD_LINK, _SYMBOLIC_LINK, _FOLDERS = b"0\x007", ord("1"), ord("2"), b"5DV"
_EXTENSIONS = b"xXgLK"  # headers that describe the next one
_INNER_TAR = re.compile(rf"(?:.*/)?[^./][^/]*?({names.TAR_ENDING})", re.IGNORECASE | re.DOTALL)
_TAR_EXTENSIONS = {".tar", ".gz", ".tgz", ".bz2", ".tbz", ".tbz2", ".xz", ".txz"}


def members(location: str, reading: Reading) -> Iterator[Member]:
    with open_container(location, reading.access) as file:
        if not is_compressed(file.read(16)):  # then its end shows at once whether it is whole
            file.seek(max(file.seek(0, io.SEEK_END) - _BLOCK, 0))
            if file.read() != _ZEROS:
                raise damaged(location, "a tar ends in a block of zeros, and this file does not")
        file.seek(0)
        yield from _of_stream(Window(file).buffered(), location, reading, "", 0, 1)


def _of_stream(
    stream: Any, location: str, reading: Reading, folder: str, offset: int | None, depth: int
) -> Iterator[Member]:
    """`offset` is where the stream starts in the container, or None if it is inflated."""
    if is_compressed(stream.peek(16)):
        with inflated(stream, location) as content:
            yield from _of_stream(content, location, reading, folder, None, depth)
        return
    read, most_bytes, position, zeros = stream.read, reading.max_bytes, 0, 0
    extended: dict[bytes, bytes] = {}
    while header := read(_BLOCK):
        position += _BLOCK
        if header == _ZEROS:  # more may follow, if tars were joined with `cat`
            if (zeros := zeros + _BLOCK) > MAX_PADDING:
                fault = f"it has a gap of zeros at byte {position - zeros:,}"
                raise damaged(location, f"{fault}, as an unfinished download leaves")
            continue
        zeros = 0
        try:
            kind, size = _kind_and_size(header, extended)
            if kind in _EXTENSIONS:
                extended |= _extension(kind, size, stream)
                position += size + -size % _BLOCK
                continue
        except ValueError:
            fault = f"there is no sound header at byte {position - _BLOCK:,}"
            raise damaged(location, fault) from None
        raw = (extended and extended.get(b"path")) or _name(header)
        name = folder + names.tidy(_text(raw, reading) if reading.encoding else escape_name(raw))
        start, unread = None if offset is None else offset + position, size + -size % _BLOCK
        position += unread
        extension = name[name.rfind(".") :].lower()
        if kind not in _FILES or b"GNU.sparse" in extended or raw[-1:] == b"/":
            if kind not in _FOLDERS and raw[-1:] != b"/":
                yield _no_file(kind, name, folder, _link_of(header, extended, reading))
        elif extension in _TAR_EXTENSIONS and (inner := _INNER_TAR.fullmatch(name)):
            if depth == MAX_DEPTH:
                raise ShardkitError(
                    f"{name} in {location} lies more than {MAX_DEPTH} tars deep, which is the "
                    "limit. Unpack the outer tar, and give a glob of those in it."
                )
            window, below = Window(stream, size), name[: inner.start(1)] + "/"
            where = f"{name.removeprefix(folder)} in {location}"
            yield from _of_stream(window.buffered(), where, reading, below, start, depth + 1)
            unread -= window.position
        elif (is_side := extension in SIDE_FILES and size <= MAX_TEXT_BYTES) or size <= most_bytes:
            unread -= len(data := read(size)) + len(read(-size % _BLOCK))
            yield Member(name, size, data, start, data if is_side else None)
        else:
            yield Member(name, size, None, start)
        if unread:
            _skip(read, unread, location, name)
        if extended:
            extended = {}
    if not zeros:
        raise damaged(location, "it ends before the block of zeros that closes a tar")


def _kind_and_size(header: bytes, extended: dict[bytes, bytes]) -> tuple[int, int]:
    """Raises ValueError unless the header matches its checksum."""
    # The checksum is the sum of the bytes, with spaces for its own. Adler-32 sums them fastest.
    total = zlib.adler32(header[156:], zlib.adler32(header[:148], _SPACES)) & 0xFFFF
    if len(header) < _BLOCK or total != int(header[148:156].strip(b" \0"), 8) % 65521:
        raise ValueError
    kind, field = header[156], header[124:136]
    if kind in b"123456":  # links, devices and folders have no data, whatever it says
        return kind, 0
    if b"size" in extended and kind not in _EXTENSIONS:
        size = int(extended[b"size"])
    else:  # GNU tar writes 8 GB and more in binary
        size = int.from_bytes(field[1:]) if field[0] == 128 else int(field.strip(b" \0") or b"0", 8)
    if size < 0:
        raise ValueError
    return kind, size


def _extension(kind: int, size: int, stream: Any) -> dict[bytes, bytes]:
    """Read a long name of GNU tar, or pax records, which look like `12 path=a/b\\n`."""
    if size > MAX_TEXT_BYTES:
        raise ValueError
    data = stream.read(size + -size % _BLOCK)[:size]
    if kind in b"LK":
        return {b"path" if kind in b"L" else b"linkpath": data.rstrip(b"\0")}
    records, at = {}, 0
    while at < len(data) and data[at] and kind not in b"g":
        space = data.index(b" ", at)
        if (end := at + int(data[at:space])) <= space:
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        if key.startswith(b"GNU.sparse."):
            key = b"path" if key.endswith(b".name") else b"GNU.sparse"
        records[key], at = value, end
    return records


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header.startswith(b"ustar\0", 257):
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _text(raw: bytes, reading: Reading) -> str:
    if reading.encoding and (name := names.decoded(raw, reading.encoding)):
        raw = name.encode()
    return escape_name(raw)


def _link_of(header: bytes, extended: dict[bytes, bytes], reading: Reading) -> str:
    return _text(extended.get(b"linkpath") or header[157:257].partition(b"\0")[0], reading)


def _no_file(kind: int, name: str, folder: str, link: str) -> Member:
    if kind == _HARD_LINK:
        return Member(name, 0, text=(folder + names.tidy(link)).encode(), problem=LINK)
    if kind == _SYMBOLIC_LINK:
        return Member(name, 0, text=names.link_target(name, link).encode(), problem=LINK)
    return Member(name, 0, problem=listing.SPECIAL_FILE)


def _skip(read: Any, count: int, location: str, name: str) -> None:
    while count:
        if not (skipped := len(read(min(count, 1 << 20)))):
            raise damaged(location, f"it ends in the middle of {name}")
        count -= skipped
