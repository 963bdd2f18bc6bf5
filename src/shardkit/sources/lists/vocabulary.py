"""What people call the columns of a list, and what their values look like."""

from __future__ import annotations

import re

from shardkit.sources import extensions
from shardkit.sources.folders import SPLIT_FOLDERS

# Within a role, a name in an earlier set wins, and two names in one set are ambiguous.
PATH_NAMES = (
    {
        "path", "filepath", "imagepath", "imgpath", "relativepath", "relpath", "fullpath",
        "file", "filename", "fname", "image", "img", "imagefile", "imagefilename", "imagename",
        "imgname", "photo", "picture", "uri", "imageuri", "gcsuri", "imagegcsuri", "gcspath",
        "gcsfilepath",
    },
    {"imageid", "imgid", "idcode", "fileid"},
    {"id", "name", "key", "url", "imageurl"},
)  # fmt: skip
LABEL_NAMES = (
    {"label", "class", "labelname", "classname", "classlabel"},
    {
        "labels", "classes", "category", "categoryname", "target", "labelid", "classid",
        "categoryid", "labelindex", "classindex", "labelidx", "classidx",
    },
    {"species", "breed", "diagnosis", "synset", "wnid"},
)  # fmt: skip
SPLIT_NAMES = {"split", "mluse"}
MAYBE_SPLIT_NAMES = {"set", "subset", "partition", "usage", "phase", "dataset", "datasets"}

SPLIT_WORDS = SPLIT_FOLDERS
UNASSIGNED = "unassigned"  # Vertex AI's word for no split

# What spreadsheets, databases and pandas write in place of a value. The words may also be names.
GAP = r"#(?:N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)|\\N|NaN|<NA>"
GAP_WORDS = {"nan", "na", "n/a", "null", "none"}

SPACE = r"[\s\xa0]"  # Arrow's \s lacks the no-break space
EXTENSION = extensions.ending_in(*extensions.USUAL, *extensions.RARE)

# Formats that cannot be packed still show that a row is no header.
_OTHER_EXTENSION = r"\.(?i:hei[cf]|avif|jxl|jp2|dcm|dng|cr[23]|nef|arw|p[bgnp]m|psd|svg|pdf)"
_PATH = re.compile(rf"gs://.+|(?!https?://).+(?:{EXTENSION}|{_OTHER_EXTENSION})")


def squeezed(name: str) -> str:
    """Return a name without case, spaces or punctuation: `Image ID` is `image_id`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def looks_like_path(cell: str) -> bool:
    return _PATH.fullmatch(cell.strip()) is not None


def rank(name: str, sets: tuple[set[str], ...]) -> int | None:
    return next((number for number, names in enumerate(sets) if squeezed(name) in names), None)
