"""Tell a file's format from its first bytes."""

from __future__ import annotations

import re

from shardkit.images.verdicts import Unusable, truncated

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
