"""Finding a dataset's manifest, and telling the user what to do when it is not there or damaged."""

from __future__ import annotations

import re
import shlex
from contextlib import closing

from google_crc32c import extend

from shardkit.errors import DamagedDataset, NotFound
from shardkit.format.layout import MANIFEST, keys_name
from shardkit.format.manifest import Checksum, Manifest
from shardkit.storage import WORK, Store

MANIFEST_COPY = f"{WORK}/manifest-copy.json"
"""Written after each commit, for `repair` to restore. Release 1.0 neither writes nor updates it."""

WITHOUT_A_COPY = (
    f"Restore {MANIFEST} from a backup, or pack the source into a new folder. The shards that are "
    "there can still be read as plain TFRecord files."
)

_SHARD = re.compile(r"[a-z][a-z0-9_]*-\d{5,}\.tfrecord")
_KEY_TABLE = re.compile(r"\d{5}(-\d{3})?\.parquet")


def find_manifest(store: Store) -> Manifest | None:
    """Return None if there is no such file. `check_not_lost` tells whether there should be."""
    try:
        return Manifest.decode(store.read(MANIFEST), store.locate(MANIFEST))
    except NotFound:
        return None
    except DamagedDataset as error:
        raise DamagedDataset(f"{error} {_advice(store)}") from error.__cause__


def load_manifest(store: Store) -> Manifest:
    """Raises DamagedDataset if it is damaged or lost, and NotFound if there never was one."""
    if manifest := find_manifest(store):
        return manifest
    check_not_lost(store)
    if manifest := find_manifest(store):  # published while we looked
        return manifest
    if store.children(WORK, 1):
        raise NotFound(
            f"{store.url} has no {MANIFEST}: the pack into it has not finished. Run the same "
            "`shardkit pack` command again."
        )
    raise NotFound(
        f"{store.url} is not a shardkit dataset: it has no {MANIFEST}. Give the folder that "
        "`shardkit pack` wrote."
    )


def check_not_lost(store: Store) -> None:
    """Raise DamagedDataset if a folder that had no manifest holds the rest of a dataset."""
    # A first commit moves its files in, writes the manifest, and then deletes its work. Looking in
    # that order, we cannot take one that is under way for a loss.
    if _has_dataset_files(store) and not _in_first_commit(store) and not store.stat(MANIFEST):
        raise DamagedDataset(f"The dataset {store.url} has lost its {MANIFEST}. {_advice(store)}")


def find_copy(store: Store) -> Manifest | None:
    """Return the manifest's copy, unless it is missing or damaged. It may be out of date."""
    try:
        return Manifest.decode(store.read(MANIFEST_COPY), store.locate(MANIFEST_COPY))
    except (NotFound, DamagedDataset):
        return None


def rollback_warning(store: Store, manifest: Manifest) -> str | None:
    """Notice an old backup in the manifest's place, which makes later shards look like strays."""
    copy = find_copy(store)
    # The manifest is read again, since an append may have committed since we began.
    if not (copy and copy.is_later_than(manifest) and copy.is_later_than(load_manifest(store))):
        return None
    return (
        f"{store.locate(MANIFEST)} is of version {manifest.version}, but the dataset has had "
        f"version {copy.version}. To get that back, delete {MANIFEST} and run `shardkit repair`. "
        f"To give it up instead, delete {MANIFEST_COPY} and then the stray files that `shardkit "
        f"verify` names, and the key tables after {keys_name(manifest.version)}."
    )


def fit(store: Store, manifest: Manifest) -> int:
    """Count the key tables and indexes that are as the manifest says, less those that are not."""
    small = (
        (name, sums) for name, sums in manifest.checksums().items() if name.endswith(".parquet")
    )
    return sum(1 if store.checksum(name) == expected else -1 for name, expected in small)


def checksum_of(store: Store, name: str, size: int) -> Checksum:
    """Return what a manifest would record of the first `size` bytes of a file."""
    read = crc = 0
    with closing(store.stream(name, size)) as blocks:
        for data in blocks:
            read, crc = read + len(data), extend(crc, data)
    return Checksum(read, crc)


def _advice(store: Store) -> str:
    if find_copy(store) or _in_first_commit(store):
        return (
            f"Run `shardkit repair {shlex.quote(store.url)}`, which restores it from {WORK}/ "
            "unless what is kept there is out of date."
        )
    if _has_dataset_files(store):
        return (
            f"It cannot be repaired, because {WORK}/ has no sound copy of it (release 1.0 kept "
            f"none). {WITHOUT_A_COPY}"
        )
    return "No dataset lies beside it, so give another folder."


def _has_dataset_files(store: Store) -> bool:
    if any(map(_KEY_TABLE.fullmatch, store.children("keys", 16))):
        return True
    # Other programs name their shards as we do.
    return bool(store.children(f"{WORK}/claims", 1)) and any(
        map(_SHARD.fullmatch, store.children())
    )


def _in_first_commit(store: Store) -> bool:
    """Say whether all that publishes commit 1 is still there: see `commit/work_files.py`."""
    folders = (name[:-1] for name in store.children(WORK) if name.startswith("00001-"))
    return any(
        "plan.json" in names and any(name.startswith("outcome-") for name in names)
        for names in (store.children(f"{WORK}/{folder}") for folder in folders)
    )
