"""The create-only files under .shardkit/ through which runs and tasks agree.

    claims/00002-000.json    gives commit 2 to a plan; after an abort, -001 gives it to another
    decisions/<plan>.json    commit or abort (perhaps with its grounds), once and for ever
    <plan>/                  the plan, its tasks' attempts and their receipts

Claims and decisions are never deleted, so a task or run that wakes up late always finds them.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from shardkit.commit.job import unique
from shardkit.commit.plan import Plan
from shardkit.errors import DamagedDataset, NotFound, StorageError
from shardkit.reading.cache import Cache
from shardkit.reading.manifests import find_manifest
from shardkit.storage import Store
from shardkit.storage.base import WORK

ABORT = "abort"  # any other decision is the name of the outcome to commit

_WORK_FOLDER = re.compile(r"(\d{5,})-[0-9a-f]{16}/")
_CLAIM = re.compile(r"/(\d+)-(\d+)\.json$")

_plans: Cache[tuple[str, str], Plan] = Cache(2)


def new_id(version: int) -> str:
    """Name a plan or other work. The number says after which commit it can be swept away."""
    return f"{version:05d}-{unique()}"


def folder_of(work: str) -> str:
    return f"{WORK}/{work}"


def _decision_name(plan: str) -> str:
    return f"{WORK}/decisions/{plan}.json"


@dataclass(frozen=True)
class Journal:
    store: Store

    def settle(self, name: str, data: bytes) -> bytes:
        """Create `name` unless it exists. Return what it holds, whoever wrote it."""
        try:
            self.store.create(name, data)
        except StorageError:
            if (stored := self.find(name)) is None:
                raise
            return stored
        return data

    def find(self, name: str) -> bytes | None:
        try:
            return self.store.read(name)
        except NotFound:
            return None

    def store_plan(self, plan: Plan) -> None:
        self.settle(f"{folder_of(plan.id)}/plan.json", plan.encode())
        _plans.add((self.store.url, plan.id), plan)

    def plan(self, plan: str) -> Plan | None:
        """Return None once the plan's files have been cleared away."""
        name = f"{folder_of(plan)}/plan.json"
        if (data := self.find(name)) is None:
            return None
        try:
            return _plans.add((self.store.url, plan), Plan.decode(data))
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(name) from error

    def recall(self, plan: str) -> Plan | None:
        """Like `plan`, but read only once, so it does not show that the files are still there."""
        return _plans.get((self.store.url, plan)) or self.plan(plan)

    def decision(self, plan: str) -> str | None:
        return self._value(name := _decision_name(plan), self.find(name))

    def decide(self, plan: str, decision: str | dict[str, Any]) -> str:
        """Return the plan's one decision, which is another run's if that came first."""
        name = _decision_name(plan)
        return str(self._value(name, self.settle(name, json.dumps(decision).encode())))

    def abort(self, plan: str, grounds: dict[str, Any] | None = None) -> bool:
        """Discard a plan's work, unless it has been decided to commit it."""
        if aborted := self.decide(plan, grounds or ABORT) == ABORT:
            self.store.delete_tree(folder_of(plan))
        return aborted

    def grounds(self, plan: str) -> dict[str, Any]:
        """Return what the run that aborted the plan left for others who carry it out."""
        decision = json.loads(self.store.read(_decision_name(plan)))
        return decision if isinstance(decision, dict) else {}

    def claimant(self, version: int, offer: str | None = None) -> str | None:
        """Return the plan that holds this commit. If none does, `offer` takes it."""
        attempt = 0
        while True:
            name = f"{WORK}/claims/{version:05d}-{attempt:03d}.json"
            data = self.settle(name, json.dumps(offer).encode()) if offer else self.find(name)
            plan = self._value(name, data)
            if plan is None or plan == offer or self._holds(plan, version):
                return plan
            # Only the last claim can hold, and a nightly append of nothing new leaves one a night.
            claims = map(_CLAIM.search, self.store.files(f"{WORK}/claims"))
            attempt = max([attempt + 1, *(int(m[2]) for m in claims if m and int(m[1]) == version)])

    def leftovers(self, version: int) -> list[str]:
        """Return the work folders of commits up to `version`."""
        matches = map(_WORK_FOLDER.fullmatch, self.store.children(WORK))
        return [folder_of(m[0][:-1]) for m in matches if m and int(m[1]) <= version]

    def is_committed(self, plan: str) -> bool:
        manifest = find_manifest(self.store)
        return manifest is not None and any(commit.plan == plan for commit in manifest.commits)

    def _holds(self, plan: str, version: int) -> bool:
        if not _WORK_FOLDER.fullmatch(plan + "/"):
            raise self.damaged(f"{WORK}/claims")
        if self.decision(plan) == ABORT:
            self.store.delete_tree(folder_of(plan))  # in case the run that aborted it was killed
            return False
        if self.store.stat(f"{folder_of(plan)}/plan.json"):
            return True
        # Its files go only after the manifest names it. Otherwise someone emptied the folder.
        return not self.abort(plan) and self.is_committed(plan)

    def _value(self, name: str, data: bytes | None) -> str | None:
        if data is None:
            return None
        try:
            value = json.loads(data)
        except ValueError as error:
            raise self.damaged(name) from error
        return ABORT if isinstance(value, dict) else str(value)

    def damaged(self, name: str) -> DamagedDataset:
        return DamagedDataset(
            f"{self.store.locate(name)} is damaged. With no pack running, delete "
            f"{self.store.locate(WORK)}, which holds only unfinished work, and run again."
        )
