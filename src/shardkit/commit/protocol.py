"""How a commit happens exactly once, whichever runs are killed, repeated or racing each other.

Commit N of a dataset belongs to one plan at a time. Each change of that plan's state is a single
atomic write, which only one run can win:

    state      what storage shows                          how it ends
    UNCLAIMED  no claim on N                               `claim` -> WRITING
    WRITING    a claim names the plan; no decision         `decide` -> DECIDED, `abort` -> ABORTED
    DECIDED    a decision to commit; not in the manifest   `publish` -> PUBLISHED
    PUBLISHED  the manifest names the plan                 never; `clear_up` deletes its work
    ABORTED    a decision to abort, or its work is gone    never; another plan can `claim` N

So a kill leaves one of these states, and the next run goes on from there. While the plan is
WRITING, nothing outside .shardkit/ has changed, and tasks that have a receipt are not done again.
Once it is DECIDED there is no way back, not even with --restart: its shards are being moved to
their final names, and any run can finish that from the stored PendingCommit. Readers go by the
manifest, so they see all of a commit or none of it.

Claims and decisions are never deleted, so a run or task that wakes up late still learns what became
of its plan. `work_files.py` has the names and contents of the files. No other module writes the
manifest.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from shardkit.commit import work_files
from shardkit.commit.derived import write_derived
from shardkit.commit.work_files import Decision, PendingCommit, Plan, folder_of
from shardkit.errors import Conflict, DamagedDataset, NotFound, StorageError
from shardkit.format.layout import MANIFEST
from shardkit.format.manifest import Manifest
from shardkit.reading.cache import Cache
from shardkit.reading.manifests import MANIFEST_COPY, find_copy, find_manifest, fit, load_manifest
from shardkit.storage import WORK, Store
from shardkit.text import some

_TRIES = 8  # of a write that other runs can get in the way of
_ABORT = "abort"

T = TypeVar("T")

_plans: Cache[tuple[str, str], Plan] = Cache(2)


class State(Enum):
    UNCLAIMED = auto()
    WRITING = auto()
    DECIDED = auto()
    PUBLISHED = auto()
    ABORTED = auto()


class Claim(NamedTuple):
    """The latest claim on a commit. While the commit is UNCLAIMED, `plan` is empty."""

    state: State
    plan: str
    number: int  # claims on one commit count from 0


@dataclass(frozen=True)
class CommitProtocol:
    """The protocol at one destination. Plans are named by their ids, commits by their versions."""

    store: Store

    # Questions. None of them changes anything in storage.

    def claim_on(self, version: int) -> Claim:
        plan, number = self._last_claim(version)
        return Claim(self.state_of(plan) if plan else State.UNCLAIMED, plan, number)

    def state_of(self, plan: str) -> State:
        """Return the state of a plan that has made its claim."""
        # The order matters, since others may be moving the plan on: its work is deleted only
        # after the decision, and after the manifest if the decision is to commit.
        has_work = self.store.stat(work_files.plan_name(plan)) is not None
        decision = self._decision(plan)
        if decision is not None and _is_abort(decision):
            return State.ABORTED
        if decision is not None and _includes(find_manifest(self.store), plan):
            return State.PUBLISHED
        if not has_work:  # someone deleted it by hand, or deleted the dataset that it became
            return State.ABORTED
        return State.WRITING if decision is None else State.DECIDED

    def has_decision(self, plan: str) -> bool:
        """Say whether the plan is past WRITING. It costs one read, so every task can ask."""
        return self._decision(plan) is not None

    def decided_plan(self, version: int) -> str | None:
        """Return the plan that was to become this commit. It needs no manifest to tell."""
        plan, _ = self._last_claim(version)
        decision = self._decision(plan) if plan else None
        return None if decision is None or _is_abort(decision) else plan

    def contradicts(self, manifest: Manifest) -> bool:
        """Say whether other commits were decided here than those that the manifest holds."""
        first, last = manifest.commits[0], manifest.commits[-1]
        return any(self.decided_plan(c.version) not in (None, c.plan) for c in (first, last))

    def is_foreign(self, manifest: Manifest) -> bool:
        """Say whether this is the manifest of another dataset than the one stored here.

        The decisions alone cannot tell: they are the foreign ones, if a whole dataset was copied
        over this one without its .shardkit/. So where they contradict it, the files decide.
        """
        with suppress(DamagedDataset):  # a damaged claim or decision proves nothing
            if self.contradicts(manifest):
                copy = find_copy(self.store)
                rival = fit(self.store, copy) if copy and not self.contradicts(copy) else 0
                return fit(self.store, manifest) <= rival
        return False

    def next_commit(self, base: Manifest | None) -> PendingCommit | None:
        """Return what was decided to come after `base`, unless it has been cleared up."""
        plan = self.decided_plan(base.version + 1 if base else 1)
        pending = self.pending_commit(plan) if plan else None
        return pending if pending and (base is None or pending.dataset == base.id) else None

    def abort_reason(self, plan: str) -> dict[str, Any]:
        """Return the `reason` that the winning call of `abort` gave, if any."""
        decision = self._decision(plan)
        return decision if isinstance(decision, dict) else {}

    def pending_commit(self, plan: str) -> PendingCommit | None:
        """Return what it was decided to commit, unless that has been cleared up."""
        if (decision := self._decision(plan)) is None or _is_abort(decision):
            return None
        name = f"{folder_of(plan)}/{decision}"
        return self._load(name, PendingCommit.decode)

    def read_plan(self, plan: str) -> Plan | None:
        """Return None once the plan's work has been deleted."""
        name = work_files.plan_name(plan)
        stored = self._load(name, Plan.decode)
        return stored and _plans.add((self.store.url, plan), stored)

    def cached_plan(self, plan: str) -> Plan | None:
        """Like `read_plan`, but read once in a process: the work may have been deleted since."""
        return _plans.get((self.store.url, plan)) or self.read_plan(plan)

    def find(self, name: str) -> bytes | None:
        try:
            return self.store.read(name)
        except NotFound:
            return None

    # UNCLAIMED or ABORTED -> WRITING

    def claim(self, plan: Plan) -> str:
        """Store the plan and claim its commit. Return who holds it, which may be another plan."""
        self.write_once(work_files.plan_name(plan.id), plan.encode())
        _plans.add((self.store.url, plan.id), plan)
        while (last := self.claim_on(plan.version)).state in (State.UNCLAIMED, State.ABORTED):
            if last.state is State.ABORTED:
                # Its work may have been deleted without a decision. Record an abort, so that
                # its running tasks stop.
                self.abort(last.plan)
            name = work_files.claim_name(plan.version, last.number + 1)
            offer = json.dumps(plan.id).encode()
            if self.write_once(name, offer) == offer:
                return plan.id
        return last.plan

    # WRITING -> DECIDED or ABORTED

    def decide(self, pending: PendingCommit) -> bool:
        """Decide to commit this. Return False if the plan had its one decision already."""
        plan, name = pending.commit.plan, work_files.new_pending_name()
        self.write_once(f"{folder_of(plan)}/{name}", pending.encode())
        return self._record_decision(plan, name) == name

    def abort(self, plan: str, reason: dict[str, Any] | None = None) -> bool:
        """Delete the plan's work. Return False, and keep it, if it was decided to commit it.

        The `reason` is kept for other runs of the same plan, so that all of them end alike.
        """
        if aborted := _is_abort(self._record_decision(plan, reason or _ABORT)):
            self.store.delete_tree(folder_of(plan))
        return aborted

    def clear_late_work(self, plan: str) -> None:
        """Delete what a task wrote after its plan's work was deleted, which nobody else would."""
        state = self.state_of(plan)
        if state is State.ABORTED or (state is State.PUBLISHED and not self.read_plan(plan)):
            self.store.delete_tree(folder_of(plan))

    # DECIDED -> PUBLISHED

    def publish(self, plan: str, pending: PendingCommit | None = None) -> Manifest:
        """Move the files into place, then add the commit to the manifest, then clear up.

        Every step can be repeated. The run that decided passes its `pending`, to save the read.
        """
        manifest = None if pending else find_manifest(self.store)
        if not _includes(manifest, plan):
            try:
                if not (pending := pending or self.pending_commit(plan)):
                    raise NotFound(f"The work in {self.store.locate(folder_of(plan))} is gone.")
                self.store.move(pending.moves, checksums=pending.checksums())
                manifest = self._change_manifest(lambda base: self._with_commit(base, pending))
            except StorageError as error:
                # No matter, if another run has published it and deleted the work under us.
                if not _includes(manifest := find_manifest(self.store), plan):
                    lost = isinstance(error, NotFound) and self._rebuildable_losses(plan, pending)
                    if not lost:
                        raise
                    raise DamagedDataset(
                        f"An unfinished commit has lost {some(lost)}. To finish it and rebuild "
                        f"what is missing, run `shardkit repair {shlex.quote(self.store.url)}`."
                    ) from error
        assert manifest
        return self.clear_up(manifest)

    def _rebuildable_losses(self, plan: str, pending: PendingCommit | None) -> list[str]:
        """Return the files that a decided plan has lost. Raise if it can only be given up."""
        lost = pending.lost_files(self.store) if pending else []
        # Until it is published, only its key table says which images it left out.
        if pending is None or pending.commit.key_tables.keys() & lost:
            raise DamagedDataset(
                "An unfinished commit has lost the record of what it holds. With no pack running, "
                f"delete {self.store.locate(folder_of(plan))} and any stray files that `shardkit "
                "verify` names, and pack again. If it was the first pack, start in a new folder."
            )
        return lost

    def check_base(self, base: Manifest | None, version: int, dataset: str) -> None:
        """Raise Conflict unless commit `version` of `dataset` comes right after `base`."""
        follows = (base.version + 1, base.id) == (version, dataset) if base else version == 1
        if not follows:
            raise Conflict(
                f"{self.store.locate(MANIFEST)} is no longer the one that this run started from. "
                "Run the command again with --restart."
            )

    def _with_commit(self, base: Manifest | None, pending: PendingCommit) -> Manifest:
        if base and _includes(base, pending.commit.plan):
            return base
        self.check_base(base, pending.commit.version, pending.dataset)
        return pending.onto(base)

    # PUBLISHED

    def clear_up(self, manifest: Manifest) -> Manifest:
        """Write the derived files and the manifest's copy, then delete the published work.

        The work goes last, so while any is left, the next run knows to do all of this again.
        Returns the newest manifest that it saw.
        """
        if not work_files.folders_up_to(self.store, manifest.version):
            return manifest
        written = failures = 0
        # If another commit was published meanwhile, we may have overwritten its newer files.
        while written != manifest.version:
            try:
                write_derived(self.store, manifest)
                written = manifest.version
            except NotFound:  # another run's clear_up deleted our temporary files
                if (failures := failures + 1) == _TRIES:
                    raise
            manifest = self.update_manifest_copy()
        for folder in work_files.folders_up_to(self.store, written):
            self.store.delete_tree(folder)
        return manifest

    def update_manifest_copy(self) -> Manifest:
        """Bring the manifest's copy up to date, and return the manifest."""

        def updated(stored: bytes | None) -> tuple[bytes | None, Manifest]:
            # Read after the copy, so that a slow run cannot put an older manifest over a newer.
            manifest = load_manifest(self.store)
            # If someone has put an old backup or another dataset's manifest in its place, the
            # copy is the way back.
            copy = _sound(stored)
            if not copy or copy == manifest or manifest.is_later_than(copy):
                return manifest.encode(), manifest
            keep = copy.is_later_than(manifest) or self.is_foreign(manifest)
            return stored if keep else manifest.encode(), manifest

        return self._swap(MANIFEST_COPY, updated)

    # What a repair does to the manifest

    def amend(self, dataset: str, change: Callable[[Manifest], Manifest]) -> None:
        """Record the checksums of rebuilt files in the newest manifest."""

        def checked(manifest: Manifest | None) -> Manifest:
            if manifest is None or manifest.id != dataset:
                raise Conflict(f"{self.store.url} became another dataset during the repair.")
            return change(manifest)

        self._change_manifest(checked)

    def restore(self, manifest: Manifest, last: PendingCommit | None) -> None:
        """Replace a lost, damaged or foreign manifest. Its `last` commit may have files to move."""
        if last:
            self._move_what_is_left(last)

        def restored(stored: bytes | None) -> tuple[bytes | None, None]:
            sound = _sound(stored)
            return stored if sound and not self.is_foreign(sound) else manifest.encode(), None

        self._swap(MANIFEST, restored)

    def publish_if_stuck(self) -> Manifest | None:
        """Publish a decided commit that has lost files, so that the repair can rebuild them."""
        try:
            pending = self.next_commit(find_manifest(self.store))
        except DamagedDataset:  # the manifest is restored first, and a pack names a damaged claim
            return None
        if not (pending and self._rebuildable_losses(pending.commit.plan, pending)):
            return None
        self._move_what_is_left(pending)
        return self.clear_up(self._change_manifest(lambda base: self._with_commit(base, pending)))

    def _move_what_is_left(self, pending: PendingCommit) -> None:
        lost = set(pending.lost_files(self.store))
        moves = [(source, target) for source, target in pending.moves if target not in lost]
        self.store.move(moves, checksums=pending.checksums())

    # The two kinds of write that all of this rests on

    def write_once(self, name: str, data: bytes) -> bytes:
        """Create `name` unless it exists. Return what it holds, whoever wrote it."""
        try:
            self.store.create(name, data)
        except StorageError:  # the name is taken, or the reply to our own write was lost
            if (stored := self.find(name)) is None:
                raise
            return stored
        return data

    def _swap(self, name: str, change: Callable[[bytes | None], tuple[bytes | None, T]]) -> T:
        """Replace a file by what `change` makes of it, starting over if another run gets between.

        `change` is given None for no file. It returns the new content, and a result to pass on.
        """
        failures = 0
        while True:
            try:
                old, token = self.store.read_versioned(name)
            except NotFound:
                old, token = None, 0
            new, result = change(old)
            try:
                if new is not None and old is None:
                    self.store.create(name, new)
                elif new is not None and new != old:
                    self.store.replace(name, new, token)
                return result
            except Conflict:  # the next round also learns whether it was our own write that won
                if (failures := failures + 1) == _TRIES:
                    raise

    def _change_manifest(self, change: Callable[[Manifest | None], Manifest]) -> Manifest:
        def changed(stored: bytes | None) -> tuple[bytes | None, Manifest]:
            old = None if stored is None else Manifest.decode(stored, self.store.locate(MANIFEST))
            new = change(old)
            return stored if new == old else new.encode(), new

        return self._swap(MANIFEST, changed)

    # Reading and writing claims and decisions

    def _last_claim(self, version: int) -> tuple[str, int]:
        """A claim is followed by another only once its plan is aborted, so the last one counts."""
        if (number := max(work_files.claim_numbers(self.store, version), default=-1)) < 0:
            return "", number
        name = work_files.claim_name(version, number)
        return self._parse(name, self.store.read(name), work_files.decode_claim), number

    def _decision(self, plan: str) -> Decision | None:
        name = work_files.decision_name(plan)
        return self._load(name, work_files.decode_decision)

    def _record_decision(self, plan: str, decision: Decision) -> Decision:
        """Return the plan's one decision, which is another run's if that came first."""
        name = work_files.decision_name(plan)
        stored = self.write_once(name, json.dumps(decision).encode())
        return self._parse(name, stored, work_files.decode_decision)

    def _parse(self, name: str, data: bytes, decode: Callable[[bytes], T]) -> T:
        try:
            return decode(data)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedDataset(
                f"{self.store.locate(name)} is damaged. With no pack running, delete the folders "
                f"in {self.store.locate(WORK)}, which hold only unfinished work, and run again."
            ) from error

    def _load(self, name: str, decode: Callable[[bytes], T]) -> T | None:
        return None if (data := self.find(name)) is None else self._parse(name, data, decode)


def _is_abort(decision: Decision) -> bool:
    return decision == _ABORT or isinstance(decision, dict)


def _sound(data: bytes | None) -> Manifest | None:
    try:
        return None if data is None else Manifest.decode(data, MANIFEST)
    except DamagedDataset:
        return None


def _includes(manifest: Manifest | None, plan: str) -> bool:
    return manifest is not None and any(commit.plan == plan for commit in manifest.commits)
