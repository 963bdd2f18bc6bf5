"""Zips past 4 GiB without ZIP64, as macOS makes them. Holes in a sparse file give them the size."""

import os
import struct
import zlib

import pytest

import shardkit
from tests.support import inline
from tests.support.sources import class_names, jpeg

GIB = 1 << 30
IMAGES = [(name, jpeg(name)) for name in class_names(9)]
OVERHEAD = 30 + len("a.mov") + 16  # the header and the data descriptor of a film


def write_as_macos(path, members):
    """Keep the low 32 bits of each offset and size, and 16 of the count. A number is a hole."""
    entries = []
    with path.open("wb") as file:
        for name, data in members:
            is_hole, raw, start = isinstance(data, int), name.encode(), file.tell()
            file.write(struct.pack("<4s3H16x2H", b"PK\3\4", 20, 8, 8, len(raw), 0) + raw)
            if is_hole:
                file.seek(data, os.SEEK_CUR)
                sizes = struct.pack("<3I", 0, data % 2**32, data % 2**32)
            else:
                stored = file.write(zlib.compress(data, wbits=-15) if data else b"\3\0")
                sizes = struct.pack("<3I", zlib.crc32(data), stored, len(data))
            file.write(b"PK\7\x08" + sizes)
            head = struct.pack("<4s4H4x", b"PK\1\2", 0x315, 20, 8, 8) + sizes
            entries.append(head + struct.pack("<H12xI", len(raw), start % 2**32) + raw)
        start, size, count = file.tell(), file.write(b"".join(entries)), len(entries) % 2**16
        file.write(struct.pack("<4s4x2H2I2x", b"PK\5\6", count, count, size, start % 2**32))
    return path


def films(*sizes):
    return [(f"{letter}.mov", size) for letter, size in zip("abcdef", sizes, strict=False)]


A, B, C, D = films(3 * GIB, 3 * GIB, 3 * GIB, 3 * GIB)
LAYOUTS = {
    "images in every 4 GiB": [*IMAGES[:3], A, B, *IMAGES[3:6], C, D, *IMAGES[6:]],
    "only the directory past 4 GiB": [*IMAGES, A, B],
    "an image across the mark": [*films(4 * GIB - 200), *IMAGES],
    "an offset that looks like ZIP64's sign": [*films(4 * GIB - 1 - OVERHEAD), *IMAGES],
    "a member that only its header takes past 4 GiB": [IMAGES[0], *films(4 * GIB - 9), *IMAGES[1:]],
    "over 65,535 members": [*[(f"{n}/", b"") for n in range(2**16)], *IMAGES],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_image_is_found_though_the_numbers_wrap(layout, dest, tmp_path):
    inline.pack(write_as_macos(tmp_path / "a.zip", LAYOUTS[layout]), dest)
    assert {r.key: r.image for r in shardkit.open_dataset(dest)["train"]} == dict(IMAGES)


def test_a_member_whose_own_size_wraps_is_refused_with_the_cause(dest, tmp_path):
    file = write_as_macos(tmp_path / "a.zip", [*IMAGES[:4], *films(5 * GIB), *IMAGES[4:]])
    with pytest.raises(shardkit.ShardkitError, match=r"without ZIP64.*ditto -x -k"):
        inline.pack(file, dest)
