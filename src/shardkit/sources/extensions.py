"""Which file names are images.

The usual extensions always are. The rare ones are taken where a source has nothing else, or when
--extensions names them. Beside usual images they are often the same pictures again (a phone's
HEIC next to its JPEG) or masks, so there they are left out, and a warning names the flag.
Once a commit has taken a rare extension, it records it, so that later packs of the source do too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc

from shardkit.options import PackOptions
from shardkit.text import commonest, counted

USUAL = ("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "bmp", "gif", "webp", "tif", "tiff")
RARE = ("avif", "heic", "heif", "hif", "ppm", "pgm", "pbm", "pnm")


def taken(options: PackOptions) -> set[str]:
    return {*USUAL, *(options.extensions or ())}


def ending_in(*extensions: str) -> str:
    """Return an expression, for Python and for Arrow, for a dot and one of these in any case."""
    return rf"\.(?i:{'|'.join(extensions)})"


def rare_among(names: Any) -> set[str]:
    rare = names.filter(pc.match_substring_regex(names, ending_in(*RARE) + "$"))
    return {
        name for name in RARE if pc.any(pc.ends_with(rare, f".{name}", ignore_case=True)).as_py()
    }


def any_heic(names: Any) -> bool:
    found = pc.match_substring_regex(names, ending_in("heic", "heif", "hif") + "$")
    return bool(pc.any(found).as_py())


def left_out(files: Mapping[str, int], options: PackOptions) -> str:
    """Return the warning for rare files that were not taken, counted as in {".ppm": 3}."""
    wanted = sorted({*(options.extensions or ()), *(name.lstrip(".") for name in files)})
    return (
        f"Left out {counted(sum(files.values()), 'image')} of other formats: {commonest(files)}. "
        f"To take them too, give --extensions {','.join(wanted)} (with --append, if the dataset "
        "is packed already)."
    )
