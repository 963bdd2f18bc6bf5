"""What a pack did, or would do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardkit.format.manifest import Manifest


@dataclass(frozen=True)
class SplitSummary:
    """Some shards of a split. `byte_spread` is (largest - smallest) / mean."""

    records: int
    shards: int
    bytes: int
    byte_spread: float
    record_spread: int

    @classmethod
    def of(cls, records: Sequence[int], sizes: Sequence[int]) -> SplitSummary:
        spread = (max(sizes) - min(sizes)) * len(sizes) / sum(sizes)
        return cls(sum(records), len(sizes), sum(sizes), spread, max(records) - min(records))


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The result of one run. Every file is counted once: packed, skipped, ignored or known."""

    status: str  # "packed", "up_to_date", "dry_run" or "submitted"
    dest: str
    version: int = 0  # of the dataset afterwards
    splits: dict[str, SplitSummary] = field(default_factory=dict)  # the shards of this run
    skipped: dict[str, int] = field(default_factory=dict)  # images, by reason
    ignored: dict[str, int] = field(default_factory=dict)  # other files, by extension or cause
    known: int = 0  # images that earlier commits packed or left out
    converted: dict[str, int] = field(default_factory=dict)  # packed images, by what was done
    classes: list[str] = field(default_factory=list, repr=False)
    meta: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # How the source was read: `roles`, `samples` and `counts`. Empty if a stored plan was resumed.
    reading: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    seconds: float = 0.0
    requests: dict[str, float] | None = None  # of a dry run on a bucket: reads, writes, dollars
    job_url: str | None = None  # on Dataflow
    packed: int = field(init=False)
    found: int = field(init=False)
    updated: dict[str, int] = field(init=False, compare=False)  # records changed, by column

    def __post_init__(self) -> None:
        packed = sum(split.records for split in self.splits.values())
        others = sum(self.skipped.values()) + sum(self.ignored.values()) + self.known
        object.__setattr__(self, "packed", packed)
        object.__setattr__(self, "found", packed + others)
        object.__setattr__(self, "updated", self.reading.get("updated", {}))


def added_by(manifest: Manifest, version: int) -> dict[str, SplitSummary]:
    """Summarise the shards that one commit added. Balance holds within each of these."""
    summaries = {}
    for split, shards in manifest.splits.items():
        if added := [shards[number] for number in manifest.added(version, split)]:
            sizes = [shard.data.bytes for shard in added]
            summaries[split] = SplitSummary.of([shard.records for shard in added], sizes)
    return summaries


def summary_of(dest: str, manifest: Manifest, version: int, seconds: float) -> Summary:
    commit = manifest.commits[version - 1]
    return Summary(
        status="packed",
        dest=dest,
        version=version,
        splits=added_by(manifest, version),
        skipped=dict(sum(map(Counter, commit.skipped.values()), Counter[str]())),
        ignored=commit.ignored,
        known=commit.known,
        converted=commit.converted,
        classes=manifest.classes[: commit.class_count],
        meta=manifest.meta,
        warnings=commit.warnings,
        seconds=seconds,
    )
