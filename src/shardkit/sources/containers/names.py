"""What the names of containers say: their format, a path into an archive, and a split."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.options import PackOptions
from shardkit.sources import columns, extensions
from shardkit.sources.base import USUAL_SPLITS
from shardkit.sources.folder import is_file, is_glob, matching_files
from shardkit.storage import Access, open_store
from shardkit.text import some

NO_ROOT = "/dev/null"  # the root of images that came as bytes, and have no file

TAR_ENDING = r"\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|tbz2?|txz)"
ARCHIVE_ENDING = rf"(?:\.zip|{TAR_ENDING})"

_FORMATS = {
    "zip": r"\.zip$",
    "tar": TAR_ENDING + "$",
    "parquet": r"\.parquet$",
    "tfrecord": (
        r"(?:\.(?:tfrec|tfrecords?|records?)(?:-\d+(?:-of-\d+)?)?|-\d+-of-\d+)"
        r"(?:\.gz)?$"
    ),
}
_HIDDEN = r"(?:^|/)(?:\.|(?:__MACOSX|@eaDir)/)"
_STEP_INTO = re.compile(ARCHIVE_ENDING + "(?=/|$)", re.IGNORECASE)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(USUAL_SPLITS))})(?![a-z])")
# Tools that put the whole name of the split in a fixed place: TFDS, and Hugging Face.
_SPLIT_PLACE = re.compile(r"(?:[^.]+-(?=\w+\.tfrecord-))?(\w+)(?:\.tfrecord)?-\d{5}-of-\d{5}")


class Inside(NamedTuple):
    archive: str  # or a glob of several
    path: str  # in the archive; empty for all of it


def format_of(name: str) -> str | None:
    found = (kind for kind, ending in _FORMATS.items() if re.search(ending, name, re.IGNORECASE))
    return next(found, None)


def without_ending(name: str) -> str:
    """Return `a/cats` for `a/cats.tar.gz`. A TFRecord keeps its number."""
    ending = rf"(?:{ARCHIVE_ENDING}|\.parquet|(?:\.tfrec(?:ords?)?)?(?:\.gz)?)$"
    return re.sub(ending, "", name, count=1, flags=re.IGNORECASE)


def as_unpacked(location: str) -> str:
    """Return `a/photos/train` for `a/photos.zip/train`."""
    return _STEP_INTO.sub("", location)


def inside_archive(location: str, access: Access) -> Inside | None:
    """Return the archive that a location is, or leads into. A folder named `a.zip` is none."""
    for step in _STEP_INTO.finditer(location):
        outer = location[: step.end()]
        if is_file(outer, access) or (
            is_glob(outer) and not open_store(outer, access).children("", 1)
        ):
            return Inside(outer, location[step.end() + 1 :])
    return None


def list_files(sources: Iterable[str], access: Access) -> list[str]:
    """Return the lists that these paths and globs name. A path may lead into an archive."""
    found = (
        [source] if inside_archive(source, access) else matching_files(source, access, "list")
        for source in sources
    )
    return [file for files in found for file in files]


def holds_images(location: str, access: Access) -> bool:
    """Tell whether a location names containers, or a folder in an archive."""
    is_there = format_of(location) and (is_glob(location) or is_file(location, access))
    return bool(is_there or inside_archive(location, access))


def is_image(files: Any, options: PackOptions) -> Any:
    endings = extensions.ending_in(*extensions.taken(options), *extensions.RARE) + "$"
    hidden = pc.match_substring_regex(files, _HIDDEN)
    return columns.flags(pc.and_not(pc.match_substring_regex(files, endings), hidden))


def shared_steps(files: Iterable[str]) -> list[str]:
    """Return the folders that all of these paths start with."""
    steps = zip(*(file.split("/")[:-1] for file in files), strict=False)
    return [step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps)]


def tidy(name: str) -> str:
    """Return a member's name without `.`, `..` and slashes at the front, so it stays a key."""
    name = name.removeprefix("./")
    if name.startswith((".", "/")) or "/." in name or "//" in name:
        return posixpath.normpath("/" + name.lstrip("/"))[1:]
    return name


def decoded(raw: bytes, encoding: str | None) -> str | None:
    """Return a member's name as UTF-8, or else in `encoding`. None if it is neither."""
    for codec in ("utf-8", encoding or "utf-8"):
        with suppress(UnicodeDecodeError):
            return raw.decode(codec)
    return None


def link_target(link: str, target: str) -> str:
    """Return the member that a symbolic link names. One that leaves the archive names none."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(link), target))


def splits_named(files: Sequence[str], folder: str) -> list[str] | None:
    """Return the split that each file's name states, or None if no name has a usual one.

    `files` are relative to `folder`. A folder below that one counts as part of the name.
    """
    words = [_split_word(file) for file in files]
    if not any(words):
        own = posixpath.basename(folder).lower()
        return [own] * len(files) if own in USUAL_SPLITS else None
    places = [_SPLIT_PLACE.match(posixpath.basename(file).lower()) for file in files]
    stated = [place[1] for place in places if place]
    # Only whole names tell test_easy from test_hard, and `extra` has no usual word at all.
    is_whole = not all(words) or len(set(stated)) > len(set(words)) or USUAL_SPLITS & set(stated)
    # But train/data-00000-of-00001 and test/data-00000-of-00001 are not one split, `data`.
    keeps_apart = len(set(zip(stated, words, strict=False))) == len(set(stated))
    if len(stated) == len(files) and is_whole and keeps_apart:
        return stated
    if silent := [file for file, word in zip(files, words, strict=True) if not word]:
        named = next(file for file, word in zip(files, words, strict=True) if word)
        raise UsageError(
            f"The name of {named} states a split, and that of {some(silent)} does not. Pack each "
            "kind of file by itself, with --split-name and --append. Or give --split-name now, to "
            "put all of them in one split."
        )
    return words


def _split_word(file: str) -> str:
    """Return the last usual word, so that `test_data-train.tar` is train. Empty if none."""
    return str(["", *_SPLIT_WORD.findall(file.lower())][-1])


def incomplete_sets(files: Iterable[str]) -> list[str]:
    """Warn where names such as train-00002-of-00004 promise more files than there are."""
    numbered = (re.match(r"(.*)-\d+-of-(\d{1,9})", file) for file in files)
    sets = Counter((its[1], int(its[2])) for its in numbered if its)
    return [
        f"The source has only {count:,} of the {promised:,} files of {stem}. If the download is "
        "incomplete, add the others with --append."
        for (stem, promised), count in sets.items()
        if count < promised
    ]
