"""What every kind of source gives: one table, with a row for each image.

A source lists its images in parts, which may run on many machines, and joins the parts into an
`Inventory`. A row says what the image is (key, label, split, meta) and where its bytes are. The
planner and the writer work from that table alone.

To add a kind of source, write one module with a `Source` and a function `recognise`, and name that
function in `_KINDS` in detect.py. folder.py is the shortest example.

That is all, if its images are files or ranges of files. A few places in planning/, stages/ and
upkeep/repair/ do ask for the `kind`, to treat the built-in ones specially: "folder" and "glob"
(classes come from folder names), "list", "rows" (a rerun must bring the same rows) and "dataset"
(the images are stored records). Any other kind takes the general path. Datasets as a source are in
dataset/source.py, since they build on views.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions, flag

TRAINING = ("train", "training")
SPLIT_FOLDERS = frozenset({*TRAINING, "val", "valid", "validation", "test", "testing"})
USUAL_SPLITS = SPLIT_FOLDERS | {"dev", "eval"}  # not read as splits, but worth a warning

# The options that only a list has any use for.
LIST_OPTIONS = (
    "path_column", "label_column", "split_column", "group_column", "encoding", "columns",
    "list_columns", "loose_paths",
)  # fmt: skip

# And those that need datasets as the source.
DATASET_OPTIONS = ("update", "keep_classes", "share", "key_prefixes")

BACKGROUND = "background"  # the class of label 0 under --first-label 1

PART_IMAGES = 10_000_000  # a Divisible source with more is planned in parts; it decides the shards
MAX_IMAGES = 100_000_000  # of any other source, which one task holds at about 200 bytes each
MAX_IN_PARTS = 2_000_000_000  # the 256 parts that a key table can have hold a quarter more

Exclusions = set[tuple[str, str]]  # a split or ANY_SPLIT, and a key


@dataclass
class Inventory:
    """Every image of a source, a row each, in any order and unique by split and key.

    What the image is. Only `key` (large_string) is required:

    - `split`, `label`: names as text, plain or dictionary-encoded. A null label means none.
    - `labels`: in place of `label` under --multi-label, a list of names. Null means unlabelled.
    - `group`: text, from the group column.
    - `reason`, `detail`: why the image is left out before it is even read; null otherwise.
    - `meta/<name>`: one for each entry of `meta`, of the type that `META_TYPES` gives it.
    - `note`: what an earlier pack has done to the image, such as converting it.

    Where its bytes are. `size` and `version` (int64) are required:

    - `path`: the file, relative to the source's root and escaped as keys are. By default, the key.
    - `offset`: the image's first byte in that file. By default, or if null, it is the whole file.
    - `size`: the image's bytes, or -1 if the file is not there.
    - `version`: what shows that the bytes are still those listed, or 0 to check only the size. For
      a whole file it is the store's version. For a range it is the first 8 bytes of the image's
      XXH3-128, as a little-endian signed integer.

    An image inside an archive or the like has other columns in place of `path` and `offset`, which
    reach the writer and not the key table: see containers/members.py.
    """

    table: pa.Table
    ignored: dict[str, int] = field(default_factory=dict)  # other files, by extension or cause
    meta: dict[str, str] = field(default_factory=dict)
    classes: list[str] | None = None  # set where the source has numbered its classes already
    warnings: list[str] = field(default_factory=list)
    exclusions: set[tuple[str, str]] = field(default_factory=set)  # (split, key) to keep out later
    # Where the path, label, split and group came from, in words.
    roles: dict[str, str] = field(default_factory=dict)
    updated: dict[str, int] = field(
        default_factory=dict
    )  # records that --update changed, by column
    from_folders: bool = False  # the classes are folders, though the source is no folder or glob


class Source(Protocol):
    """Small and picklable, since it travels to every listing task."""

    @property
    def kind(self) -> str:
        """A word for the manifest and for messages, such as folder, glob, list, rows or dataset."""

    @property
    def root(self) -> str:
        """The canonical path or URL that keys are relative to."""

    def signature(self) -> str:
        """Return a digest of any content, such as list files, that a resumed plan relies on."""

    def parts(self, count: int) -> list[Any]:
        """Divide the listing for about `count` workers. Each part is small and picklable."""

    def list_part(self, part: Any) -> pa.Table:
        """List one part, as a table that survives a trip through Parquet."""

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        """Combine the tables of all parts, which come in any order.

        Labels are final, with `label_pattern` applied. A meta column that the dataset has
        already, in `known_meta`, keeps that type.
        """


@runtime_checkable
class Divisible(Protocol):
    """What a `Source` adds if it can be read a piece at a time, and so be planned in parts."""

    @property
    def large(self) -> bool:
        """Whether to read it in pieces however short its listing is."""

    def scan(self, part: Any) -> Iterator[pa.Table]:
        """Like `list_part`, in tables of bounded size."""

    def outline(self, listing: pa.Table) -> pa.Table:
        """Return a few rows that show how to read all of these, which may be outlines."""

    def reader(self, outline: pa.Table, known_meta: Mapping[str, str]) -> PieceReader:
        """Settle how to read the source, from the outline of its whole listing."""


class PieceReader(Protocol):
    """Small and picklable. It reads every piece of a listing by the same rules."""

    def inventories(self, listing: pa.Table) -> Iterator[Inventory]:
        """Return the images of one piece, in one or more inventories."""

    def joined(self, inventories: Sequence[Inventory]) -> Inventory:
        """Return what all of them say together. Neither they nor the result have a table."""


def refuse_options(given: PackOptions, names: Iterable[str], kind: str) -> None:
    """Raise if the user gave one of these options, which this kind of source would ignore."""
    for name in names:
        if getattr(given, name) is not None:
            raise UsageError(f"{flag(name)} does not apply when the source is a {kind}.")


def without_point_zero(label: str) -> str:
    """Return `3` for `3.0` or `3,00`, as spreadsheets write whole numbers."""
    return re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", label)


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise ShardkitError(
            f"The source has more than {MAX_IMAGES:,} images, the limit for one run of its kind. "
            "Only folders, globs and lists in many files can have more. Pack a part of it, then "
            "add the others with --append and the same --image-root."
        )


def check_total(images: int) -> None:
    if images > MAX_IN_PARTS:
        raise ShardkitError(
            f"The source has more than {MAX_IN_PARTS:,} images, the limit for one run. Pack a part "
            "of it, then add the others with --append and the same --image-root."
        )
