"""--attach NAME=FOLDER: find each image's side file, and refer to it in the meta column NAME.

The side file of `cat/1.jpg` is `cat/1.png`, with any extension. If FOLDER ends in a pattern such as
`*_mask.gif`, it is `cat/1_mask.gif`. Where no image has one by its whole key, the keys' first
folders are dropped, as many from each. A side file serves one image only, and nothing is read here.
"""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.annotation_columns import BYTES, NO_ATTACHMENT, REFERENCE, attachments
from shardkit.format.keys import META_PREFIX
from shardkit.images import DEFAULT_MAX_BYTES
from shardkit.options import PackOptions, folder_and_pattern
from shardkit.sources import columns
from shardkit.sources.base import Inventory
from shardkit.sources.containers.archives import Archives
from shardkit.sources.containers.names import format_of, inside_archive
from shardkit.sources.folder import is_file, nothing_at
from shardkit.storage import Access, escape_name, listing, open_store, relative_to
from shardkit.storage.threads import map_ahead
from shardkit.text import counted, format_size, some

Mask = NDArray[np.bool_]
Positions = NDArray[np.int64]  # for each image, its file in the listing, or -1

_TEXT = pa.large_string()
_HIDDEN = r"(^|/)(\.|(__MACOSX|@eaDir)/)"


def attach(found: Inventory, root: str, options: PackOptions, known: Mapping[str, str]) -> None:
    """Add a column for each --attach, and refuse what the attachments could not follow."""
    for name, location in (options.attach or {}).items():
        if name in found.meta or known.get(name, BYTES) != BYTES:
            raise UsageError(f"There is a meta column {name} already. Give --attach another name.")
        if len(found.table):
            _add(found, name, location, root, options)
    names = attachments(found.meta)
    if names and options.resize:
        way = "Leave out --resize, and give the loader a sample_transform that resizes both"
        raise UsageError(
            f"--resize would change the images and not their {some(names)}, since attachments are "
            f"stored byte for byte. {way}"
            + (", or leave the attachments out with --meta-columns." if not options.attach else ".")
        )
    lacking = [name for name in attachments(known) if name not in names]
    if lacking and options.append and not options.attach_optional:
        raise UsageError(
            f"The dataset's records have the attachment {lacking[0]}, and these would not. Give "
            f"--attach {lacking[0]}=FOLDER, or --attach-optional to add them without it."
        )
    if names:
        _leave_out_large(found, names, options.max_image_bytes or DEFAULT_MAX_BYTES)


def references(keys: Any, location: str, root: str, access: Access) -> pa.StructArray:
    """Return each key's side file as it is today, or null."""
    files = _listing(location, access)
    return _references(files, _match(keys, files, location, root))


def _add(found: Inventory, name: str, location: str, root: str, options: PackOptions) -> None:
    files, keys = _listing(location, options.access), found.table["key"]
    at = _match(keys, files, location, root)
    if (at < 0).all() and not (options.append and options.attach_optional):
        raise UsageError(
            f"No image has a file in {location}. Images are named like {keys[0].as_py()}, and "
            f"files there like {some(files['name'][:2].to_pylist())}. A side file has its image's "
            "path and name, with any extension. If the names have more, give a pattern in quotes, "
            f"as in --attach '{name}=FOLDER/*_mask.png'."
        )
    are_images = _side_files_among_images(keys, files, at, location, root)
    found.meta[name] = BYTES
    found.table = found.table.append_column(META_PREFIX + name, _references(files, at))
    found.roles[name] = f"the file of each image's name in {location}"
    if are_images.any():
        found.table, at = found.table.filter(~are_images), at[~are_images]
    _refuse_changed_images(found.table.filter(at >= 0), name)
    if _escaped_under(location, root) is None and (spare := len(files) - len(set(at[at >= 0]))):
        found.ignored[f"{name} without an image"] = spare
    _deal_with_missing(found, at < 0, name, location, options)


def in_zip(paths: Any, folder: str, access: Access) -> pa.StructArray:
    """Return where these side files lie in their zip today, or null."""
    files = _files_in(folder, access)
    return _references(files, _positions(paths, files["name"]))


def _files_in(folder: str, access: Access) -> pa.Table:
    inside, store = inside_archive(folder, access), open_store(folder, access)
    if inside and format_of(inside.archive) == "zip" and is_file(inside.archive, access):
        options = PackOptions(anonymous=access.anonymous, billing_project=access.billing_project)
        archives = Archives.at([inside], options)
        return archives.tree([archives.containers.listing()])[0]
    if inside or is_file(folder, access):
        raise UsageError(f"--attach reads a folder or one zip, and not {folder}. Unpack it first.")
    if not store.children("", 1):
        raise ShardkitError(nothing_at(folder, access).replace("The source", "The --attach folder"))
    threads = 16 if store.remote else 1
    parts = map_ahead(lambda p: list(store.scan(p)), store.scan_parts("", threads), threads=threads)
    return pa.Table.from_batches([batch for part in parts for batch in part], listing.SCHEMA)


def _listing(location: str, access: Access) -> pa.Table:
    """List the files that may be side files, with the `stem` that their image would have."""
    folder, pattern = folder_and_pattern(location)
    files = _files_in(folder, access)
    files = files.filter(pc.invert(pc.match_substring_regex(files["name"], _HIDDEN)))
    for closed in files["name"].filter(pc.equal(files["problem"], listing.UNREADABLE_FOLDER)):
        raise ShardkitError(f"Cannot read the folder {folder}/{closed}: permission denied.")
    files = files.filter(files["problem"].is_null()).sort_by("name")
    names = _composed(files["name"])
    if not pattern:
        return files.append_column("stem", _without_extension(names))
    before, after = (
        "".join(f"\\x{{{ord(char):x}}}" for char in unicodedata.normalize("NFC", _escaped(text)))
        for text in pattern.split("*")
    )
    expression = f"(?s)^(.*/)?{before}([^/]+){after}$"
    stems = pc.replace_substring_regex(names, expression, r"\1\2")
    files = files.append_column("stem", stems).filter(pc.match_substring_regex(names, expression))
    if not len(files):
        raise UsageError(f"No file in {folder} is named like {pattern}. Correct the pattern.")
    return files


def _match(keys: Any, files: pa.Table, location: str, root: str) -> Positions:
    """Return each image's side file, by the first spelling of the keys that finds any."""
    names = _composed(keys.cast(_TEXT))
    own = _own_files(keys, files, location, root)
    stems = files["stem"]
    if not folder_and_pattern(location)[1] and _escaped_under(location, root) == "":
        # The side files lie beside the images, and no image is a side file.
        stems = pc.if_else(np.isin(np.arange(len(files)), own), None, stems)
    for spelling in _spellings(names):
        both = (_positions(its, stems) for its in (spelling, _without_extension(spelling)))
        long, short = (np.where(its == own, -1, its) for its in both)  # 1.jpg.png, and 1.png
        for row in np.flatnonzero((long >= 0) & (short >= 0) & (long != short))[:1]:
            raise _several(keys[row], files["name"].take([short[row], long[row]]), location)
        if (at := np.maximum(long, short)).max(initial=-1) >= 0:
            _refuse_ambiguous(keys, files["name"], stems, at, location)
            return at
    return np.full(len(keys), -1)


def _spellings(names: Any) -> Iterable[Any]:
    """Yield the names, then with one more leading folder dropped each time."""
    yield names
    for _ in range(pc.max(pc.count_substring(names, "/")).as_py() or 0):
        names = pc.replace_substring_regex(names, "^[^/]*/", "", max_replacements=1)
        yield names


def _several(key: Any, names: Any, location: str) -> UsageError:
    rivals = names.to_pylist()
    pattern = f"{folder_and_pattern(location)[0]}/*.{rivals[0].rpartition('.')[2]}"
    return UsageError(
        f"The side file of {key.as_py()} could be any of {some(rivals)}. Choose with a pattern in "
        f"quotes, as in --attach 'NAME={pattern}'."
    )


def _refuse_ambiguous(keys: Any, names: Any, stems: Any, at: Positions, location: str) -> None:
    matched = np.flatnonzero(at >= 0)
    first = _positions(stems, stems)
    twins = np.bincount(first[first >= 0], minlength=len(names))[at[matched]]
    if twins.max() > 1:
        row = matched[twins.argmax()]
        raise _several(keys[row], names.filter(first == at[row]), location)
    owner = np.zeros(len(names), np.int64)
    owner[at[matched]] = matched
    others = keys.take(owner[at[matched]])  # one key may be in two splits
    if (shared := columns.flags(pc.not_equal(keys.take(matched), others))).any():
        row = matched[shared.argmax()]
        raise UsageError(
            f"{names[at[row]].as_py()} in {location} could belong to {keys[row].as_py()} or to "
            f"{keys[owner[at[row]]].as_py()}. Lay the side files out in the same folders as the "
            "images, and give images in one folder names that differ before the extension."
        )


def _own_files(keys: Any, files: pa.Table, location: str, root: str) -> Positions:
    """Return where each image itself is in the listing, if the two folders overlap."""
    folder = folder_and_pattern(location)[0]
    if (below := _escaped_under(location, root)) is not None:
        return _positions(keys, _prefixed(below, files["name"]))
    if above := relative_to(root, folder):
        return _positions(_prefixed(_escaped(above), keys), files["name"])
    return np.full(len(keys), -1)


def _side_files_among_images(
    keys: Any, files: pa.Table, at: Positions, location: str, root: str
) -> Mask:
    """Return the images that are another's side file, as `1_mask.png` is beside `1.jpg`."""
    own = _own_files(keys, files, location, root)
    return np.asarray((own >= 0) & np.isin(own, at) & (at < 0))


def _refuse_changed_images(table: pa.Table, name: str) -> None:
    """A dataset's record may no longer have the shape of the file that the side file describes."""
    if "note" not in table.column_names:
        return
    changed = pc.match_substring_regex(table["note"].cast(_TEXT), "resized|shrunk|turned")
    if keys := table["key"].filter(changed)[:4].to_pylist():
        raise UsageError(
            f"{some(keys)} were resized or turned when they were packed, so their {name} might "
            "not fit. Pack the original images with --attach."
        )


def _deal_with_missing(
    found: Inventory, missing: Mask, name: str, location: str, options: PackOptions
) -> None:
    """Leave out the images without a side file, unless their whole split has none, as tests do."""
    table = found.table
    split, splits = np.zeros(len(table), np.int32), list[str]()
    if "split" in table.column_names:
        split, splits = columns.codes(table["split"])
    held_out = [n for n, its in enumerate(splits) if not its.startswith("train")]
    bare = np.isin(split, np.setdiff1d(held_out, split[~missing]))
    if bare.any():
        names = [splits[number] for number in np.unique(split[bare])]
        found.warnings.append(f"No image of {some(names)} has a {name}. They are packed without.")
    if not (missing := missing & ~bare).any():
        return
    keys = some(table["key"].filter(missing).sort()[:4].to_pylist())
    count = counted(int(missing.sum()), "image")
    found.warnings.append(f"There is no {name} for {count} in {location}: {keys}.")
    if not options.attach_optional:
        detail = f"there is no {name} for it; --attach-optional packs it without"
        _leave_out(found, missing, NO_ATTACHMENT, detail)


def _leave_out_large(found: Inventory, names: Sequence[str], limit: int) -> None:
    """Hold a record as a whole to the limit, so that it fits in a protocol buffer."""
    image = total = found.table["size"].to_numpy()
    for name in names:
        sizes = pc.struct_field(found.table[META_PREFIX + name], "size")
        total = total + sizes.fill_null(0).to_numpy()
    if (large := (total > limit) & (image <= limit)).any():
        detail = f"with its attachments it is over {format_size(limit)}; raise --max-image-bytes"
        _leave_out(found, large, "too_large", detail)


def _leave_out(found: Inventory, rows: Mask, reason: str, detail: str) -> None:
    """Give these rows a reason, unless they have one."""
    table = found.table
    if "reason" in table.column_names:
        rows = rows & columns.flags(table["reason"].is_null())
    for name, text in (("reason", reason), ("detail", detail)):
        old = table[name].cast(_TEXT) if name in table.column_names else pa.nulls(len(rows), _TEXT)
        table = columns.with_column(table, name, pc.if_else(rows, pa.scalar(text, _TEXT), old))
    found.table = table


def _references(files: pa.Table, at: Positions) -> pa.StructArray:
    chosen, nothing = files.take(pa.array(at, mask=at < 0)), pa.nulls(len(at), pa.int64())
    fields = [
        chosen[name].combine_chunks() if name in files.column_names else nothing
        for name in ("name", "size", "version", "start", "span")
    ]
    return pa.StructArray.from_arrays(fields, fields=list(REFERENCE), mask=pa.array(at < 0))


def _positions(wanted: Any, names: Any) -> Positions:
    return np.array(pc.index_in(wanted, names, skip_nulls=True).fill_null(-1), np.int64)


def _without_extension(names: Any) -> Any:
    return pc.replace_substring_regex(names, r"\.[^./]*$", "", max_replacements=1)


def _composed(names: Any) -> Any:
    """macOS stores an accent apart from its letter, and other systems seldom do."""
    if pc.all(pc.string_is_ascii(names), min_count=0).as_py():
        return names
    parts = (part.to_pylist() for part in columns.slices(names))
    return pa.chunked_array([[unicodedata.normalize("NFC", n) for n in p] for p in parts], _TEXT)


def _escaped_under(location: str, root: str) -> str | None:
    """Return the name of the side files' folder under the image root, or None if it is outside."""
    below = relative_to(folder_and_pattern(location)[0], root)
    return below and _escaped(below)


def _escaped(path: str) -> str:
    return escape_name(os.fsencode(path))


def _prefixed(folder: str, names: Any) -> Any:
    before, slash = (pa.scalar(text, _TEXT) for text in (folder, "/" * bool(folder)))
    return pc.binary_join_element_wise(before, names.cast(_TEXT), slash)
