"""From a listing of files to images with splits and labels, by their folders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError
from shardkit.options import PackOptions
from shardkit.sources import columns, extensions, folders
from shardkit.sources.base import Inventory, check_count
from shardkit.storage import listing as listings
from shardkit.text import some

OTHER_CASE = "another letter case than the glob"

_JUNK_FOLDERS = frozenset({"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN"})
_TEXT = pa.dictionary(pa.int32(), pa.string())
_IMAGES = pa.schema(
    [
        ("key", pa.large_string()),
        ("size", pa.int64()),
        ("version", pa.int64()),
        ("folder", _TEXT),
        ("detail", _TEXT),
        ("rare", _TEXT),  # its extension, if that alone does not make it an image
    ]
)


@dataclass
class _Others:
    """The files that are no images: how many, and a few of those that may explain a gap."""

    counts: Counter[str] = field(default_factory=Counter)
    links: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)


def inventory_of(
    listing: pa.Table | Iterable[pa.Table], options: PackOptions, folder: str = ""
) -> Inventory:
    """Sort a listing into images and other files. `folder` is the source's own name in it."""
    others = _Others()
    batches, count = [], 0
    for table in [listing] if isinstance(listing, pa.Table) else listing:
        for batch in table.to_batches(65_536):
            batches.append(_images(batch, folder, extensions.taken(options), others))
            check_count(count := count + len(batches[-1]))
    images = pa.Table.from_batches(batches, _IMAGES)
    warnings = []
    if 0 < images["rare"].null_count < len(images):
        rare = {f".{name}": n for name, n in columns.tally(images["rare"].cast("string")).items()}
        others.counts.update(rare)
        warnings.append(extensions.left_out(rare, options))
        images = images.filter(images["rare"].is_null())
    where, names = columns.codes(images["folder"])
    layout = folders.read_layout(names, folder, options)
    splits = columns.codes(pa.array(layout.splits, pa.string()))
    table = images.drop_columns(["folder", "rare"]).append_column(
        "split", columns.named(splits[0][where], splits[1])
    )
    if options.label_pattern:
        label = columns.extract(table["key"], options.label_pattern)
    else:
        labels = columns.codes(pa.array(layout.labels, pa.string()))
        label = columns.named(labels[0][where], labels[1])
    reason = columns.named(
        np.where(columns.flags(table["detail"].is_valid()), 0, -1), ["unreadable"]
    )
    table = table.append_column("label", label).append_column("reason", reason)
    warnings += layout.warnings
    if others.links:
        warnings.append(
            f"Nothing is behind the link {some(others.links)}. If it led to a folder, its images "
            "are missing."
        )
    if others.lists and not options.labels and label.null_count == len(label):
        warnings.append(
            f"The images have no labels. If {some(others.lists)} holds them, give it, or a "
            "quoted glob of such lists, as SOURCE."
        )
    return Inventory(table, dict(sorted((+others.counts).items())), warnings=warnings)


def _each(texts: pa.Array, test: Callable[[str], bool]) -> pa.Array:
    """Ask about each distinct value of a dictionary-encoded array once."""
    return pa.array([test(text) for text in texts.dictionary.to_pylist()], pa.bool_()).take(
        texts.indices
    )


def _is_hidden(path: str, source: str) -> bool:
    below = path[len(source) :].split("/")
    return any(name.startswith(".") or name in _JUNK_FOLDERS for name in below)


def _images(batch: pa.RecordBatch, source: str, taken: set[str], others: _Others) -> pa.RecordBatch:
    """Return the images of a batch, and account for the rest in `others`."""
    name, problem, ignored = batch["name"], batch["problem"], others.counts
    parent, base = columns.rsplit(name, "/")
    parent = parent.fill_null("").dictionary_encode()
    hidden = pc.or_(_each(parent, lambda path: _is_hidden(path, source)), pc.starts_with(base, "."))

    unread = pc.equal(problem, listings.UNREADABLE_FOLDER).fill_null(False)
    for path in name.filter(unread).to_pylist():
        if not _is_hidden(path, source):
            raise ShardkitError(
                f"Cannot read the folder {path or '.'}: permission denied. Its images would be "
                "missing, so allow reading it or move it out of the source."
            )
    hidden = pc.or_(hidden, unread)
    passed = pc.and_not(pc.is_in(problem, pa.array([listings.LINK_LOOP, OTHER_CASE])), hidden)
    ignored.update({"hidden": hidden.true_count, **columns.tally(problem.filter(passed))})

    stem, extension = columns.rsplit(base, ".")
    extension = pc.if_else(stem.is_valid(), extension, "").dictionary_encode()
    is_image = _each(extension, lambda text: text.lower() in (*taken, *extensions.RARE))
    spellings = [text.lower() for text in extension.dictionary.to_pylist()]
    rare = pa.array([None if text in taken else text for text in spellings], pa.string())
    visible = pc.invert(pc.or_(hidden, passed))
    other = pc.and_not(visible, is_image)
    is_list = _each(extension, lambda text: text.lower() in ("csv", "tsv", "jsonl", "parquet"))
    for few, rows in (
        (others.links, pc.equal(problem, listings.DANGLING_LINK)),
        (others.lists, is_list),
    ):
        few[:] = sorted({*few, *name.filter(pc.and_(other, rows)).sort()[:4].to_pylist()})[:4]
    for text, count in columns.tally(extension.filter(other)).items():
        ignored["." + text.lower() if 0 < len(text) <= 12 else "no extension"] += count

    arrays = [name, batch["size"], batch["version"], parent, problem.dictionary_encode()]
    arrays.append(rare.take(extension.indices).dictionary_encode())
    images = pa.record_batch(arrays, names=_IMAGES.names).cast(_IMAGES)
    keep = pc.and_(visible, is_image)
    return images if keep.true_count == len(keep) else images.filter(keep)
