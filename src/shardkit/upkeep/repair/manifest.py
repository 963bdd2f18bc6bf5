"""A lost or damaged manifest, restored from its copy under .shardkit/ if that is up to date.

The copy is written just after each commit. If a run was killed in between, that commit's work is
still there and fills the gap. But release 1.0 commits without writing the copy, so the copy is
checked against the claims and the files: an old manifest would hide the later images.
"""

from __future__ import annotations

from shardkit.commit.protocol import CommitProtocol
from shardkit.commit.work_files import PendingCommit
from shardkit.errors import DamagedDataset
from shardkit.format import layout
from shardkit.format.manifest import Manifest
from shardkit.reading.manifests import MANIFEST_COPY, WITHOUT_A_COPY, find_copy
from shardkit.storage import Store
from shardkit.text import some


def restore_manifest(store: Store, damage: DamagedDataset) -> list[str]:
    """Restore it and return any warnings, or change nothing and raise DamagedDataset.

    `damage` is what reading the manifest raised, and says all there is to say without a copy.
    """
    protocol, copy = CommitProtocol(store), find_copy(store)
    foreign = copy is not None and not _is_of_this_dataset(protocol, copy)
    base = None if foreign else copy
    pending = _next_commit(protocol, base)
    manifest = pending.onto(base) if pending else base
    if manifest is None:
        if foreign:
            raise _refusal(store, "is of another dataset, which this folder held before")
        raise damage
    warnings = _check_up_to_date(protocol, manifest)
    protocol.restore(manifest, pending)
    return warnings


def _is_of_this_dataset(protocol: CommitProtocol, copy: Manifest) -> bool:
    """`rm -r shards/*` spares .shardkit/, so the copy can outlive its dataset."""
    first, last = copy.commits[0], copy.commits[-1]
    return all(protocol.decided_plan(c.version) in (None, c.plan) for c in (first, last))


def _next_commit(protocol: CommitProtocol, base: Manifest | None) -> PendingCommit | None:
    plan = protocol.decided_plan(base.version + 1 if base else 1)
    pending = protocol.pending_commit(plan) if plan else None
    return pending if pending and (base is None or pending.dataset == base.id) else None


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
