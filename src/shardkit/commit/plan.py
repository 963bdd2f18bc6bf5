"""A stored plan: what one commit will hold, and a task for each of its shards."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from shardkit.format.manifest import KeyTable, parse_key_table


class Task(NamedTuple):
    split: str
    records: int
    bytes: int  # estimated
    part: int  # the file that holds its rows
    first_group: int  # and the row groups in it
    groups: int


@dataclass(frozen=True, kw_only=True)
class Plan:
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
    keys: KeyTable  # of the planned key table, which is the final one if no task skips an image

    def encode(self) -> bytes:
        return json.dumps({**asdict(self), "keys": self.keys.entry()}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Plan:
        values = json.loads(data)
        values["tasks"] = [Task(*task) for task in values["tasks"]]
        values["keys"] = parse_key_table(values["keys"])
        return cls(**values)
