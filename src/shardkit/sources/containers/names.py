"""Which file names are containers, and paths that lead into an archive: `photos.zip/train`."""

from __future__ import annotations

import re
from typing import NamedTuple

from shardkit.storage import Access, open_file

TAR_ENDING = r"\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|tbz2?|txz)"
ARCHIVE_ENDING = rf"(?:\.zip|{TAR_ENDING})"

_FORMATS = {
    "zip": r"\.zip$",
    "tar": TAR_ENDING + "$",
    "parquet": r"\.parquet$",
    "tfrecord": r"(?:\.(?:tfrec|tfrecords?|records?)(?:-\d+(?:-of-\d+)?)?|-\d+-of-\d+)(?:\.gz)?$",
}
_STEP_INTO = re.compile(ARCHIVE_ENDING + "(?=/|$)", re.IGNORECASE)


class Inside(NamedTuple):
    archive: str
    path: str  # in the archive; empty for all of it


def format_of(name: str) -> str | None:
    found = (kind for kind, ending in _FORMATS.items() if re.search(ending, name, re.IGNORECASE))
    return next(found, None)


def inside_archive(location: str, access: Access) -> Inside | None:
    """Return the archive that a location is, or leads into. A folder named `a.zip` is none."""
    for step in _STEP_INTO.finditer(location):
        store, name = open_file(location[: step.end()], access)
        if name and store.stat(name):
            return Inside(location[: step.end()], location[step.end() + 1 :])
    return None
