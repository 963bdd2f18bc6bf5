"""A lost or damaged manifest, restored from its copy under .shardkit/ if that is up to date.

The copy is written just after each commit. If a run was killed in between, that commit's work is
still there and fills the gap. But release 1.0 commits without writing the copy, so the copy is
checked against the claims and the files: an old manifest would hide the later images.
"""

from __future__ import annotations

from shardkit.commit.protocol import CommitProtocol
from shardkit.errors import DamagedDataset
from shardkit.format import layout
from shardkit.format.manifest import Manifest
from shardkit.reading.manifests import MANIFEST_COPY, WITHOUT_A_COPY, find_copy, load_manifest
from shardkit.storage import Store
from shardkit.text import some


def restore_manifest(store: Store, damage: DamagedDataset) -> list[str]:
    """Restore it and return any warnings, or change nothing and raise DamagedDataset.

    `damage` is what reading the manifest raised, and says all there is to say without a copy.
    """
    protocol, copy = CommitProtocol(store), find_copy(store)
    # `rm -r shards/*` spares .shardkit/, so the copy can outlive its dataset.
    foreign = copy is not None and protocol.contradicts(copy)
    base = None if foreign else copy
    pending = protocol.next_commit(base)
    manifest = pending.onto(base) if pending else base
    if manifest is None:
        if foreign:
            raise _refusal(store, "is of another dataset, which this folder held before")
        raise damage
    warnings = _check_up_to_date(protocol, manifest)
    protocol.restore(manifest, pending)
    return warnings


def sound_manifest(protocol: CommitProtocol) -> Manifest:
    """Return the manifest, or raise DamagedDataset, also if it is that of another dataset."""
    store = protocol.store
    if protocol.is_foreign(manifest := load_manifest(store)):
        raise DamagedDataset(
            f"{store.locate(layout.MANIFEST)} is the manifest of another dataset, and there is no "
            f"sound copy of the right one. {WITHOUT_A_COPY}"
        )
    return manifest


def _check_up_to_date(protocol: CommitProtocol, manifest: Manifest) -> list[str]:
    store, version = protocol.store, manifest.version
    committed_since = protocol.decided_plan(version + 1) is not None
    # An unknown shard alone may be anybody's file. A key table is ours.
    unknown = [f"keys/{name}" for name in store.children("keys") if name.endswith(".parquet")]
    if committed_since:
        unknown[:0] = [name for name in store.children() if name.endswith(".tfrecord")]
    known = manifest.checksums()
    if later := [name for name in unknown if name not in known]:
        raise _refusal(
            store,
            f"is of version {version}, and later commits added {some(later)}",
            f" To give those commits up instead, copy {MANIFEST_COPY} to {layout.MANIFEST} and "
            "move their shards, indexes and key tables away.",
        )
    if committed_since:
        return [
            f"{layout.MANIFEST} was restored at version {version}. This folder once had a commit "
            f"{version + 1}, of which no file is left. If you need its images, append them again."
        ]
    return []


def _refusal(store: Store, fault: str, other_way: str = "") -> DamagedDataset:
    return DamagedDataset(
        f"{store.locate(layout.MANIFEST)} was not restored: its copy {MANIFEST_COPY} {fault}. "
        f"Release 1.0 packs without updating the copy. {WITHOUT_A_COPY}{other_way}"
    )
