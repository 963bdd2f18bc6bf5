"""From a plan's receipts to the commit that they add up to, or the reason why there is none."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import pyarrow as pa

from shardkit.commit.derived import left_out
from shardkit.commit.job import unique
from shardkit.commit.journal import Journal, folder_of
from shardkit.commit.plan import Plan
from shardkit.commit.plan_files import planned_keys
from shardkit.commit.write import Receipt, receipt_name
from shardkit.errors import StorageError, TooManySkipped
from shardkit.format import keys, layout
from shardkit.format.manifest import Checksum, Commit, Manifest, Shard, parse_commit
from shardkit.options import PackOptions
from shardkit.planning.class_checks import emptied_classes
from shardkit.planning.draft import out_of_step
from shardkit.reading.key_tables import key_batches
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.text import commonest, some
from shardkit.writing.records import Skip
from shardkit.writing.shard_builder import SUFFIXES
from shardkit.writing.sinks import write_key_table


@dataclass(frozen=True)
class Outcome:
    """All that any run needs to finish a commit."""

    dataset: str
    commit: Commit
    classes: list[str]
    meta: dict[str, str]
    shards: dict[str, list[Shard]]
    moves: list[tuple[str, str]]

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
        values = asdict(self)
        values["commit"]["keys"] = self.commit.keys.entry()
        return json.dumps(values).encode()

    @classmethod
    def decode(cls, data: bytes) -> Outcome:
        values = json.loads(data)
        values["commit"] = parse_commit(values["commit"])
        values["shards"] = {
            split: [Shard(records, *(Checksum(*c) for c in sums)) for records, *sums in shards]
            for split, shards in values["shards"].items()
        }
        return cls(**values)


def checked_receipts(journal: Journal, plan: Plan) -> list[Receipt]:
    """Return every task's receipt, once it agrees with the plan and with storage."""
    store, names = journal.store, [receipt_name(plan.id, n) for n in range(len(plan.tasks))]
    found = list(map_ahead(journal.find, names, threads=32 if store.remote else 1))
    stored = store.files(f"{folder_of(plan.id)}/attempts")
    receipts, unsound = [], []
    for name, task, data in zip(names, plan.tasks, found, strict=True):
        if data is None:
            continue
        with suppress(ValueError, TypeError):  # a damaged receipt is as good as a damaged shard
            stem, built = receipt = Receipt.decode(data)
            sizes = [stored[stem + end].size for end in SUFFIXES if stem + end in stored]
            complete = built.shard.records + len(built.skips) == task.records
            if complete and sizes == [checksum.bytes for checksum in built.shard[1:]]:
                receipts.append(receipt)
                continue
        unsound.append(name)
    if lacking := len(names) - len(receipts):
        if unsound and not journal.decision(plan.id):
            store.delete(unsound)
        raise StorageError(
            f"{lacking:,} of {len(names):,} shards are missing or incomplete in "
            f"{store.locate(folder_of(plan.id))}. Run the same command again to write them."
        )
    return receipts


def skip_counts(plan: Plan, receipts: Sequence[Receipt]) -> dict[str, dict[str, int]]:
    counts = defaultdict(Counter[str], {split: Counter(n) for split, n in plan.skipped.items()})
    for task, receipt in zip(plan.tasks, receipts, strict=True):
        counts[task.split].update(skip.reason for skip in receipt.built.skips if not skip.retry)
    return {split: dict(sorted(reasons.items())) for split, reasons in counts.items() if reasons}


def check_limit(
    images: Mapping[str, int],
    skipped: Mapping[str, Mapping[str, int]],
    examples: Sequence[str],
    options: PackOptions,
) -> None:
    for split, reasons in skipped.items():
        faults = {reason: n for reason, n in reasons.items() if reason != keys.EXCLUDED}
        count, allowed = sum(faults.values()), options.skips_allowed(images.get(split, 0))
        if count > allowed:
            raise TooManySkipped(
                f"Nothing was committed: {count:,} of the {images[split]:,} images of {split} were "
                f"skipped, and the limit is {allowed:,}. Reasons: {commonest(faults)}. For example:"
                + "".join(f"\n  {example}" for example in examples[:3])
                + f"\nTo go on without them, run the same command with --max-skipped {count} or "
                "more: nothing is written again. After mending the files, add --restart instead."
            )


def outcome_of(
    store: Store, plan: Plan, base: Manifest | None, receipts: Sequence[Receipt]
) -> Outcome:
    """Number the shards that are not empty, and write the key table that says so."""
    shards: dict[str, list[Shard]] = {}
    moves: list[tuple[str, str]] = []
    planned: Counter[str] = Counter()
    renumbered: dict[tuple[str, int], int] = {}
    for task, (stem, built) in zip(plan.tasks, receipts, strict=True):
        first = len(base.splits.get(task.split, ())) if base else 0
        if built.shard.records:
            number = first + len(shards.setdefault(task.split, []))
            shards[task.split].append(built.shard)
            namers = (layout.shard_name, layout.index_name, layout.idx_name)
            moves += [
                (stem + e, n(task.split, number)) for e, n in zip(SUFFIXES, namers, strict=True)
            ]
            if number != first + planned[task.split]:
                renumbered[task.split, first + planned[task.split]] = number
        planned[task.split] += 1

    table, checksum = planned_keys(plan.id), plan.keys
    pairs = zip(plan.tasks, receipts, strict=True)
    skips = {
        (skip.key, task.split): skip for task, receipt in pairs for skip in receipt.built.skips
    }
    if skips:
        table = f"{folder_of(plan.id)}/keys-{unique()}.parquet"
        groups = _amended(key_batches(store, planned_keys(plan.id), plan.keys), skips, renumbered)
        checksum = write_key_table(store, table, keys.schema(plan.meta), groups)
    moves.append((table, layout.keys_name(plan.version)))

    skipped = skip_counts(plan, receipts)
    tables = {**(base.key_tables if base else {}), table: checksum}
    any_left_out = skipped or (base and base.commits[-1].left_out)
    outstanding = left_out(store, tables) if any_left_out else {}
    converted = sum((Counter(receipt.built.converted) for receipt in receipts), Counter[str]())
    warnings = list(plan.warnings)
    if plan.meta and plan.kind != "dataset" and any("upright" in note for note in converted):
        warnings.append(out_of_step(plan.meta, "turned upright (see --orientation keep)"))
    if lost := sorted(plan.images.keys() - shards.keys()):
        warnings.append(f"Every new image of {some(lost)} was skipped: see {layout.SKIPPED}.")
    if skipped:
        warnings += emptied_classes(store, tables, plan.classes)
    commit = Commit(
        version=plan.version,
        plan=plan.id,
        source=plan.source,
        kind=plan.kind,
        root=plan.root,
        options=plan.options,
        codecs=plan.codecs,
        class_count=len(plan.classes),
        meta_count=len({*plan.meta, *(base.meta if base else ())}),
        shards={split: len(added) for split, added in shards.items()},
        keys=checksum,
        skipped=skipped,
        left_out=dict(sorted(Counter(reason for reason, _ in outstanding.values()).items())),
        converted=dict(sorted(converted.items())),
        ignored=plan.ignored,
        known=plan.known + sum(skip.retry for skip in skips.values()),
        warnings=warnings,
    )
    return Outcome(plan.dataset, commit, plan.classes, plan.meta, shards, moves)


def _amended(
    groups: Iterator[pa.Table],
    skips: Mapping[tuple[str, str], Skip],
    renumbered: Mapping[tuple[str, int], int],
) -> Iterator[pa.Table]:
    names = ("key", "split", "shard", "reason", "detail")
    for rows in groups:
        key, split, shard, reason, detail = (rows[name].to_pylist() for name in names)
        for row, place in enumerate(zip(key, split, strict=True)):
            if shard[row] is not None and (skip := skips.get(place)):
                shard[row], reason[row], detail[row] = None, skip.reason, skip.detail
            elif renumbered:
                shard[row] = renumbered.get((split[row], shard[row]), shard[row])
        for name, values in zip(names[2:], (shard, reason, detail), strict=True):
            at = rows.schema.get_field_index(name)
            rows = rows.set_column(at, name, pa.array(values, rows.schema.types[at]))
        yield rows
