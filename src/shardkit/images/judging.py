"""Where judging starts: `judge` takes a file's bytes and returns the verdict.

Nearly every image is an ordinary JPEG that can be stored as it is. One regular expression
recognises such a header, several times faster than a walk through its segments in Python, which
on thumbnails is most of the work. This fast path only ever accepts. Any other file is identified
by its first bytes, whatever its name, and goes to `jpeg` or to `other_formats`.
"""

from __future__ import annotations

import re
import struct
from functools import cache
from importlib.metadata import version

from simplejpeg import decode_jpeg

from shardkit.errors import import_extra
from shardkit.images.jpeg import judge_jpeg
from shardkit.images.jpeg_header import END, MAX_SEGMENTS, START
from shardkit.images.metadata import APP0, Metadata, Segment
from shardkit.images.verdicts import Accepted, ImageRules, Skipped, Unusable, truncated

_read_size = struct.Struct(">HHB").unpack_from
# 13,000 x 13,000 is under MAX_STORED_PIXELS, so such a picture need not be shrunk to fit.
_COMMON_SIDE = 13_000


def judge(data: bytes, rules: ImageRules) -> Accepted | Skipped:
    """Return the JPEG to store for this file's content, or why there is none.

    The same bytes and rules give the same verdict on any thread, and an accepted JPEG is accepted
    again unchanged. Bad bytes never raise; MemoryError does, since it may not happen next time.
    """
    header = match_common_header(data) or match_behind_metadata(data)
    if header and data.endswith(END):
        height, width, channels = _read_size(data, header.start(header.lastindex or 0))
        if (
            0 < width <= _COMMON_SIDE
            and 0 < height <= _COMMON_SIDE
            and width * height <= rules.max_pixels
            and (rules.resize is None or min(width, height) <= rules.resize)
        ):
            try:
                if rules.check == "decode":
                    decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
            except ValueError:
                pass  # `_judge_fully` names the fault, or mends it.
            else:
                # This is Accepted(...) without the Python-level call that NamedTuple adds.
                return tuple.__new__(Accepted, (data, width, height, channels, None, None))
    try:
        return _judge_fully(data, rules)
    except Unusable as unusable:
        return unusable.verdict


def _judge_fully(data: bytes, rules: ImageRules) -> Accepted:
    kind = identify(data)
    if kind == "JPEG":
        return judge_jpeg(data, rules)
    from shardkit.images.other_formats import convert  # Loads Pillow.

    return convert(data, kind, rules)


# A regular expression cannot read a length and skip that far, so each length is spelled out.
# These are a Huffman segment's, under 256 bytes. The two of the standard tables are tried first.
_LENGTHS = (0x1F, 0xB5, *range(0x14, 0x1F), *range(0x20, 0xB5), *range(0xB6, 0x100))
_SHORT_SEGMENT = rb"\x00(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (n, n - 2) for n in _LENGTHS)

# The header from its tables on. Either branch captures the height, width and channel count.
_CODING = rb"""
    (?: \xff\xdb \x00 (?: \x43 \x00.{64} \xff\xdb\x00\x43 | \x84 \x00.{64} ) \x01.{64}  # two tables
        \xff[\xc0-\xc2] \x00\x11 \x08 (.{4} \x03) ..\x00 ..\x01 ..\x01      # and 8-bit colour,
      | \xff\xdb \x00\x43 \x00.{64}                                         # or one table
        \xff[\xc0-\xc2] \x00\x0b \x08 (.{4} \x01) ..\x00 )                  # and 8-bit grey
    (?: \xff\xc4 (?: %b | \x01\xa2 .{416} )                                 # Huffman tables
      | \xff\xdd \x00\x04 .. )*+                                            # restart interval
    \xff\xda \x00 (?: \x0c .{7} | \x08 .{3} ) \x00 (?: \x3f\x00 | \x00[\x01-\x0d] )     # first scan
"""
_JFIF = rb"\xff\xe0 \x00\x10 JFIF\x00 \x01 .{8}"
# libgd and FFmpeg sign every file that they write with a short comment.
_COMMENT = rb"\xff\xfe \x00(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (n, n - 2) for n in range(3, 80))

# It matches at the start of a file or, for `match_behind_metadata`, at any later place.
match_common_header = re.compile(
    rb"(?: \A \xff\xd8 (?: %b )?+ (?: %b )?+ | (?<=.) )" % (_JFIF, _COMMENT)
    + _CODING % _SHORT_SEGMENT,
    re.DOTALL | re.VERBOSE,
).match


def match_behind_metadata(data: bytes) -> re.Match[bytes] | None:
    """Match a header that is common but for its metadata, if that is sound and turns nothing."""
    if not data.startswith(START):
        return None
    segments: list[Segment] = []
    at, last = len(START), len(data) - 4
    while at <= last and data[at] == 0xFF and APP0 <= data[at + 1] < 0xFF:
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if end < at + 4 or len(segments) > MAX_SEGMENTS:
            return None
        segments.append((data[at + 1], data[at + 4 : end]))
        at = end
    header = match_common_header(data, at)
    if header is None:
        return None
    metadata = Metadata(segments)
    return header if metadata.orientation == 1 and not metadata.faulty else None


# Each group is named as Pillow names the format. A JPEG may follow what a careless web server
# prints first: blank space or a byte-order mark.
_READABLE = re.compile(
    rb"""(?P<JPEG> (?:\xef\xbb\xbf)? \s{0,64} \xff\xd8\xff )
       | (?P<PNG> \x89PNG )
       | (?P<GIF> GIF8[79]a )
       | (?P<BMP> BM .{12} [\x0c-\x7c]\0\0\0 )
       | (?P<WEBP> RIFF .{4} WEBP )
       | (?P<TIFF> II[*+]\0 | MM\0[*+] )
       | (?P<PPM> P[1-6]\s )
       | (?P<AVIF> .{4} ftyp (?: m[is]f1 (?:.{4}){1,8}? )? avi[fs] )
       | (?P<HEIF> .{4} ftyp (?: he[iv][cx] | m[is]f1 ) )""",
    re.DOTALL | re.VERBOSE,
)
_UNREADABLE = {
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "Photoshop": rb"8BPS",
    "Netpbm PAM": rb"P7\s",
    "DICOM": rb".{128}DICM",
}
_IMPOSTORS = {
    "a Git LFS pointer. Run `git lfs pull` to get the image": rb"version https://git-lfs",
    "markup, perhaps a server's error page. Download the image again": rb"\s{0,64}<",
    "blank where its header should be. Copy or download it again": rb"\0{16}",
}


def identify(data: bytes) -> str:
    """Return the name of a format that can be read, or raise Unusable with what the file is."""
    if match := _READABLE.match(data):
        return str(match.lastgroup)
    if not data:
        raise Unusable("empty", "The file has no content. Copy or download it again.")
    if data == b"\xff\xd8":
        raise truncated("The file ends inside the JPEG header")
    for name, signature in _UNREADABLE.items():
        if re.match(signature, data, re.DOTALL):
            raise Unusable("unsupported", f"The file is {name}. Convert it to JPEG or PNG first.")
    for description, signature in _IMPOSTORS.items():
        if re.match(signature, data):
            raise Unusable("not_an_image", f"The file is {description}.")
    raise Unusable(
        "not_an_image",
        f"The file begins with {data[:8].hex(' ')}, which is no known image format. "
        "Replace or remove it.",
    )


_version = cache(version)  # every write task asks, and a search of the path takes milliseconds


def codec_versions() -> dict[str, str]:
    """Return the versions of the libraries that decide converted bytes, without loading them."""
    return {name: _version(name) for name in ("pillow", "simplejpeg")}


def require_heic() -> None:
    """Raise a ShardkitError that names the extra, unless HEIC files can be read."""
    import_extra("pillow_heif", "heic")
