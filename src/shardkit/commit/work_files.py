"""The names and contents of the files under .shardkit/. `protocol.py` says who writes them when.

    claims/00002-000.json      the id of the plan that claimed commit 2; after an abort comes -001
    decisions/<plan>.json      a Decision
    manifest-copy.json         for `repair`, should manifest.json be lost
    <plan>/                    the plan's work, deleted once it is published or aborted:
      plan.json                  a Plan
      keys*.parquet, parts/      its rows: as a key table, and divided among its tasks
      attempts/                  shards and indexes, under a new name for each try of a task
      receipts/000007.json       a Receipt: which attempt won task 7
      outcome-<random>.json      a PendingCommit
    <version>-<job>/           a run's shelf, while it plans: see stages/shelf.py

Unfinished work outlives an upgrade, so a new field in any of these needs a default.
"""

from __future__ import annotations

import json
import re
import secrets
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardkit.format.manifest import (
    Checksum,
    Commit,
    KeyTable,
    Manifest,
    Shard,
    keys_entry,
    parse_commit,
    parse_keys,
)
from shardkit.storage import WORK, Store
from shardkit.writing.shard_builder import Built, Skip

Decision = str | dict[str, Any]
"""To commit: the name of the PendingCommit's file. To abort: "abort", or a dict that says why."""

_ID = re.compile(r"(\d{5,})-[0-9a-f]{16}")
_CLAIM = re.compile(r"(\d+)-(\d+)\.json")


def unique() -> str:
    return secrets.token_hex(8)


def new_id(version: int) -> str:
    """Name a plan, or other work that may be deleted once commit `version` is published."""
    return f"{version:05d}-{unique()}"


def folder_of(work: str) -> str:
    return f"{WORK}/{work}"


def folders_up_to(store: Store, version: int) -> list[str]:
    """Return the folders of the work that `new_id` named for this commit or an earlier one."""
    ids = (_ID.fullmatch(name[:-1]) for name in store.children(WORK) if name.endswith("/"))
    return [folder_of(match[0]) for match in ids if match and int(match[1]) <= version]


def claim_name(version: int, number: int) -> str:
    return f"{WORK}/claims/{version:05d}-{number:03d}.json"


def claim_numbers(store: Store, version: int) -> list[int]:
    claims = map(_CLAIM.fullmatch, store.children(f"{WORK}/claims"))
    return [int(match[2]) for match in claims if match and int(match[1]) == version]


def decode_claim(data: bytes) -> str:
    # The id becomes the name of a folder to delete, so nothing else may pass for one.
    if not (match := _ID.fullmatch(json.loads(data))):
        raise ValueError("it names no plan")
    return match[0]


def decision_name(plan: str) -> str:
    return f"{WORK}/decisions/{plan}.json"


def decode_decision(data: bytes) -> Decision:
    if not isinstance(decision := json.loads(data), str | dict):
        raise TypeError("it is no decision")
    return decision


def plan_name(plan: str) -> str:
    return f"{folder_of(plan)}/plan.json"


def attempts_folder(plan: str) -> str:
    return f"{folder_of(plan)}/attempts"


def receipts_folder(plan: str) -> str:
    return f"{folder_of(plan)}/receipts"


def receipt_name(plan: str, number: int) -> str:
    return f"{receipts_folder(plan)}/{number:06d}.json"


def new_pending_name() -> str:
    return f"outcome-{unique()}.json"


class RowGroups(NamedTuple):
    """Where some rows of a task lie."""

    file: str  # in the plan's folder
    first: int
    end: int


class Task(NamedTuple):
    """One shard to write."""

    split: str
    records: int
    bytes: int  # estimated
    rows: list[RowGroups]  # from one part of the source, or from several in turn

    @classmethod
    def decode(cls, entry: list[Any]) -> Task:
        split, records, size, *rows = entry
        if len(rows) == 3:  # as release 1.0 wrote it
            file, first, groups = rows
            rows = [[(f"parts/{file:05d}.parquet", first, first + groups)]]
        return cls(split, records, size, [RowGroups(*groups) for groups in rows[0]])


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one commit will hold, and a task for each of its shards."""

    id: str
    job: str
    dataset: str
    version: int
    request: dict[str, Any]
    fingerprint: str | None  # of rows from a pipeline, which a rerun brings again
    source: list[str]
    kind: str
    root: str
    options: dict[str, Any]
    codecs: dict[str, str]
    classes: list[str]
    meta: dict[str, str]
    images: dict[str, int]  # by split: those that this run is the first to try
    skipped: dict[str, dict[str, int]]  # by split and reason: those of them that need no reading
    examples: list[str]  # a few of these, for a message
    ignored: dict[str, int]
    known: int
    warnings: list[str]
    tasks: list[Task]
    keys: tuple[KeyTable, ...]  # the planned key table, which is final if no task skips an image
    key_files: list[str] = field(default_factory=lambda: ["keys.parquet"])  # one for each part

    @property
    def key_tables(self) -> dict[str, KeyTable]:
        """The parts of the planned key table, by their names in the store."""
        names = (f"{folder_of(self.id)}/{file}" for file in self.key_files)
        return dict(zip(names, self.keys, strict=True))

    def encode(self) -> bytes:
        return json.dumps({**vars(self), "keys": keys_entry(self.keys)}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Plan:
        values = json.loads(data)
        values["tasks"] = list(map(Task.decode, values["tasks"]))
        values["keys"] = parse_keys(values["keys"])
        return cls(**values)


class Receipt(NamedTuple):
    """The attempt that won a task, whose files are `stem` + each suffix."""

    stem: str
    built: Built

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Receipt:
        stem, ((records, *checksums), converted, skips) = json.loads(data)
        shard = Shard(records, *(Checksum(*pair) for pair in checksums))
        return cls(stem, Built(shard, converted, [Skip(*skip) for skip in skips]))


@dataclass(frozen=True)
class PendingCommit:
    """A commit that is ready but for its moves and the manifest: any run can publish it."""

    dataset: str
    commit: Commit
    classes: list[str]
    meta: dict[str, str]
    shards: dict[str, list[Shard]]
    moves: list[tuple[str, str]]  # from the work folder to the final name

    def checksums(self) -> dict[str, Checksum]:
        """Return the checksum of each file that `moves` moves, by its final name."""
        result = {name: table.whole for name, table in self.commit.key_tables.items()}
        for split, shards in self.shards.items():
            ours = (f"{split}-", f"index/{split}-")
            names = [target for _, target in self.moves if target.startswith(ours)]
            result.update(zip(names, (c for shard in shards for c in shard[1:]), strict=True))
        return result

    def lost_files(self, store: Store) -> list[str]:
        """Return the final names of the files that are neither in the work folder nor in place."""
        # Look where they come from first, so that one which is moved meanwhile is still seen.
        present = set(store.files(folder_of(self.commit.plan)))
        for folder in ("", "index", "keys"):
            present.update(store.files(folder, recursive=False))
        return [target for source, target in self.moves if not {source, target} & present]

    def onto(self, base: Manifest | None) -> Manifest:
        base = base or Manifest(id=self.dataset)
        names = sorted({*base.splits, *self.shards})
        return replace(
            base,
            classes=self.classes,
            meta=base.meta | self.meta,
            commits=[*base.commits, self.commit],
            splits={s: base.splits.get(s, []) + self.shards.get(s, []) for s in names},
        )

    def encode(self) -> bytes:
        return json.dumps({**vars(self), "commit": self.commit.entry()}).encode()

    @classmethod
    def decode(cls, data: bytes) -> PendingCommit:
        values = json.loads(data)
        values["commit"] = parse_commit(values["commit"])
        values["shards"] = {
            split: [Shard(records, *(Checksum(*c) for c in sums)) for records, *sums in shards]
            for split, shards in values["shards"].items()
        }
        return cls(**values)
