"""A zip: its listing comes from the central directory, and its members are read in place.

`zipfile` is not used, because it keeps an object of about 600 bytes for each member, and every
worker would have to load all of those before it could read one. The layouts are PKWARE's APPNOTE.
"""

from __future__ import annotations

import io
import stat
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from shardkit.errors import ShardkitError
from shardkit.sources.containers import names
from shardkit.sources.containers.members import LINK, Reading
from shardkit.sources.containers.streams import Window, damaged, open_container
from shardkit.storage import Unavailable, escape_name

_END = struct.Struct("<4sH6xII2x")  # signature, disk, the directory's size and offset
_END_64 = struct.Struct("<4s12xI20xQQ")  # the same
_LOCATOR_BYTES = 20  # between the two
# Signature, maker's system, flags, method, CRC, stored size, size, the lengths of the name, the
# extra field and the comment, file attributes, and the offset of the local header.
_ENTRY = struct.Struct("<4sxB2xHH4xIIIHHH4xII")
_LOCAL = struct.Struct("<4s4xH16xHH")  # signature, method, the lengths of name and extra field
_LONGEST_LOCAL = _LOCAL.size + 2 * 0xFFFF
_IN_ZIP64, _WRAP = 0xFFFFFFFF, 1 << 32
_ZIP64_FIELD, _UNICODE_FIELD = 0x0001, 0x7075
_STORED, _DEFLATED, _ENCRYPTED, _UTF8, _UNIX = 0, 8, 1, 1 << 11, 3
_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "XZ", 98: "PPMd"}

_ROW = pa.schema(
    [("name", pa.large_string())]
    + [(name, pa.int64()) for name in ("size", "version", "start", "stored")]
    + [("is_link", pa.bool_())]
)


def listing_columns(location: str, reading: Reading) -> dict[str, pa.Array]:
    """Return the columns of the listing that differ from member to member."""
    with open_container(location, reading.access) as file:
        start, size, shift = _find_directory(file, location)
        # macOS uses no ZIP64. It drops the high bits of each number, the directory's offset too.
        wraps = shift > 0 and shift % _WRAP == 0
        file.seek(start)
        entries = _entries(Window(file, size).buffered(), location, reading.encoding, wraps)
        batches = []
        while rows := list(islice(entries, 16_384)):
            batches.append(pa.record_batch(list(zip(*rows, strict=True)), schema=_ROW))
        table = pa.Table.from_batches(batches, _ROW)
        starts, stored = table["start"].to_numpy(), table["stored"].to_numpy()
        starts = _unwrapped(starts, stored, start, location) if wraps else starts + shift
        # Only a member's own header says how long that header is, so read up to the next member.
        order = starts.argsort()
        spans = np.empty_like(starts)
        spans[order] = np.diff(starts[order], append=start)
        if (spans < stored + _LOCAL.size).any() or (starts < 0).any():
            raise damaged(location, "its members overlap")
        columns = {name: table[name] for name in ("name", "size", "version")}
        columns["start"] = pa.array(starts)
        columns["span"] = pa.array(np.minimum(spans, stored + _LONGEST_LOCAL))
        columns |= _links(file, pa.table(columns), table["is_link"].to_numpy())
    return columns


def unzipped(data: bytes, size: int, version: int) -> bytes | Unavailable:
    """Return a member from the bytes of its span. Never inflates past the listed size."""
    if len(data) < _LOCAL.size or not data.startswith(b"PK\x03\x04"):
        return Unavailable("unreadable", "its header in the zip is damaged")
    _, method, name_bytes, extra_bytes = _LOCAL.unpack_from(data)
    start = _LOCAL.size + name_bytes + extra_bytes
    if method == _STORED:
        content = data[start : start + size]
    else:
        try:
            content = zlib.decompressobj(-15).decompress(memoryview(data)[start:], size + 1)
        except zlib.error:
            return Unavailable("unreadable", "its compressed data in the zip is damaged")
    if len(content) > size:
        return Unavailable("unreadable", f"it inflates past the {size:,} bytes that the zip states")
    if len(content) != size or _version(zlib.crc32(content)) != version:
        return Unavailable("unreadable", "it does not match its CRC in the zip")
    return content


def _version(crc: int) -> int:
    return crc + 1  # since 0 means that a version is unknown


def _find_directory(file: BinaryIO, location: str) -> tuple[int, int, int]:
    """Return where the directory starts, its size, and how many bytes precede the zip itself."""
    before = _END_64.size + _LOCATOR_BYTES
    first = file.seek(max(file.seek(0, io.SEEK_END) - before - _END.size - 0xFFFF, 0))
    tail = file.read()
    if (end := tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)) < 0:
        raise damaged(location, "a zip ends in a list of its members, and this file does not")
    _, disk, size, offset = _END.unpack_from(tail, end)
    if end >= before and tail.startswith(b"PK\x06\x06", end - before):
        _, disk, size, offset = _END_64.unpack_from(tail, end := end - before)
    if disk:
        raise ShardkitError(
            f"{location} is the last part of a split zip. Join the parts first, as with "
            "`zip -s 0 SPLIT.zip --out WHOLE.zip`."
        )
    if (start := first + end - size) < offset:
        raise damaged(location, "it is shorter than its list of members says")
    return start, size, start - offset


def _unwrapped(starts: np.ndarray, stored: np.ndarray, end: int, location: str) -> np.ndarray:
    """Return the offsets of which `starts` has the low 32 bits. The directory lies at `end`.

    Each member is taken to lie at the first place after the one before it that has those bits. If
    that leads to the directory, no other reading is possible.
    """
    lengths = np.append(0, stored)
    steps = np.diff(starts, prepend=0, append=end)
    offsets: np.ndarray = np.cumsum(lengths + (steps - lengths) % _WRAP)
    if offsets[-1] != end:
        raise ShardkitError(
            f"{location} is over 4 GB without ZIP64, as macOS makes zips, and does not say where "
            "its members lie: one of them seems to be over 4 GB itself. Unpack it on a Mac, with a "
            "double click or `ditto -x -k`, and give the folder."
        )
    return offsets[:-1]


def _entries(
    directory: BinaryIO, location: str, encoding: str | None, wraps: bool
) -> Iterator[tuple[str, int, int, int, int, bool]]:
    while head := directory.read(_ENTRY.size):
        if len(head) < _ENTRY.size or not head.startswith(b"PK\x01\x02"):
            raise damaged(location, "its list of members cannot be read")
        _, system, flags, method, crc, stored, size, *lengths, mode, start = _ENTRY.unpack(head)
        raw, extra, _ = map(directory.read, lengths)
        if raw.isascii():
            name = raw.decode().replace("\\", "/")
        else:
            name = _foreign_name(raw, extra, None if flags & _UTF8 else encoding)
        if name.endswith("/"):
            continue
        if flags & _ENCRYPTED:
            raise ShardkitError(
                f"{location} is encrypted ({name} is). Unpack it with its password, and give the "
                "folder."
            )
        if method not in (_STORED, _DEFLATED):
            raise ShardkitError(
                f"{name} in {location} is compressed with {_METHODS.get(method, 'a rare method')}, "
                "and only stored and deflated members are read. Unpack it, and give the folder."
            )
        if _IN_ZIP64 in (size, stored, start) and not wraps:
            size, stored, start = _widened((size, stored, start), extra, location)
        is_link = system == _UNIX and stat.S_ISLNK(mode >> 16)
        yield names.tidy(name), size, _version(crc), start, stored, is_link


def _field(extra: bytes, wanted: int) -> bytes:
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        if kind == wanted:
            return extra[at + 4 : at + 4 + size]
        at += 4 + size
    return b""


def _widened(numbers: tuple[int, ...], extra: bytes, location: str) -> list[int]:
    """Replace each number that did not fit in four bytes by the next one of the ZIP64 field."""
    try:
        layout = f"<{numbers.count(_IN_ZIP64)}q"
        wide = iter(struct.unpack_from(layout, _field(extra, _ZIP64_FIELD)))
    except struct.error:
        raise damaged(location, "a member lacks its ZIP64 sizes") from None
    return [next(wide) if number == _IN_ZIP64 else number for number in numbers]


def _foreign_name(raw: bytes, extra: bytes, encoding: str | None) -> str:
    unicode = _field(extra, _UNICODE_FIELD)
    if unicode[1:5] == struct.pack("<I", zlib.crc32(raw)):  # else the member was renamed since
        raw = unicode[5:]
    name = names.decoded(raw, encoding)
    if name is not None:
        return name.replace("\\", "/")
    # In Shift JIS and GBK, the second byte of a letter can be that of a backslash.
    return escape_name(raw if b"/" in raw else raw.replace(b"\\", b"/"))


def _links(file: BinaryIO, table: pa.Table, is_link: np.ndarray) -> dict[str, pa.Array]:
    """Return the `problem` and `text` of symbolic links, whose content is their target."""
    if not is_link.any():
        return {}
    targets: list[bytes | None] = [None] * len(table)
    for row, link in zip(np.flatnonzero(is_link), table.filter(is_link).to_pylist(), strict=True):
        file.seek(link["start"])
        data = file.read(min(link["span"], _LONGEST_LOCAL))
        target = unzipped(data, min(link["size"], 4096), link["version"])
        path = escape_name(target) if isinstance(target, bytes) else ""
        targets[row] = names.link_target(link["name"], path).encode()
    return {
        "problem": pa.array([LINK]).take(pa.array(np.zeros(len(table), int), mask=~is_link)),
        "text": pa.array(targets),
    }
