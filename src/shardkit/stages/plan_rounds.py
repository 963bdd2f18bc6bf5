"""Planning a source that is too large for one task, in three rounds of tasks.

A part is the images whose seeded hashes lie in one range. So it is a uniform sample of the source,
and it has every row of a key, the stored ones included. Rows travel by the shelf.

    round    a task for each       what it does                            what then meets
    scatter  piece of the listing  sorts its images by their hashes        witnesses
    sift     part                  `select` and `sift`                     tallies and sizes
    deal     part                  fills its shards and writes its files   a line for each shard

An engine runs a round's tasks, in any order, anywhere and any number of times, and calls `then`
with one result of each. That returns the next round, or the run. Nothing here is resumed after a
kill, since only the last `then` claims the commit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import groupby
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardkit.commit.work_files import new_id
from shardkit.errors import ShardkitError, UsageError
from shardkit.format import keys
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.planning import levelling, parts, recorded_options
from shardkit.planning.balance import Numbers, shard_numbers
from shardkit.planning.candidates import ORDER, with_order
from shardkit.planning.chosen import Chosen
from shardkit.planning.selection import Selection
from shardkit.planning.tally import Tally
from shardkit.planning.witnesses import witnesses_of
from shardkit.reading.key_tables import stored_exclusions
from shardkit.sources import base as limits
from shardkit.sources import columns
from shardkit.sources.base import Divisible, Exclusions, Inventory, PieceReader
from shardkit.sources.option_files import read_exclusions
from shardkit.stages import plan_steps
from shardkit.stages.compare import StoredRows, table_rows
from shardkit.stages.job import Run
from shardkit.stages.listing import Listing, Piece, shelved
from shardkit.stages.plan_files import PartFiles, write_part
from shardkit.stages.shelf import Section, Shelf, concatenated
from shardkit.storage.threads import bundles

ROUNDS = 3

_ROWS_PER_SECTION = 250_000

Pile = dict[int, Section]
"""Rows on the shelf, by the first byte of their hashes."""

AtOnce = Callable[[Run, Manifest | None, Inventory], Run]


@dataclass(frozen=True)
class Round:
    title: str
    tasks: list[Callable[[], Any]]
    then: Callable[[list[Any]], Round | Run]
    spent: list[Section] = field(default_factory=list)  # earlier rounds' files, not needed again


@dataclass(frozen=True)
class _Shared:
    """What every task is told. All that can be large is on the shelf."""

    run: Run
    shelf: Shelf
    exclusions: list[Section]  # those of --exclude, and then those of earlier commits
    source: Inventory | None = None  # without its table; known after the first round
    witnesses: Sequence[Section] = ()
    parts: int = 0

    def load_exclusions(self) -> list[Exclusions]:
        tables = self.shelf.get(self.exclusions)
        return [set(zip(*table.to_pydict().values(), strict=True)) for table in tables]

    def inventory(self, rows: pa.Table) -> Inventory:
        assert self.source
        return replace(deepcopy(self.source), table=rows)

    def select(self, base: Manifest | None, inventory: Inventory) -> Selection:
        now, earlier = self.load_exclusions()
        return plan_steps.select(self.run, base, inventory, now, lambda: earlier)


# Scatter


class _Scattered(NamedTuple):
    piles: list[Pile]
    witnesses: list[Section]
    inventories: list[Inventory]  # without their tables


class _StoredPile(NamedTuple):
    version: int
    renamed: bool
    pile: Pile


def first_round(run: Run, listed: list[Listing], shelf: Shelf, at_once: AtOnce) -> Round:
    """`at_once` plans a source whose images turn out to be one part after all."""
    source, options, base = run.source, run.options, plan_steps.base_of(run)
    assert isinstance(source, Divisible)
    pieces, outline = shelved(source, listed, shelf), list[pa.Table]()
    for table in shelf.get(section for piece in pieces for section in piece.outline):
        outline = [source.outline(pa.concat_tables([*outline, table]))]
    reader = source.reader(outline[0], base.meta if base else {})
    now = read_exclusions(options.exclude, options) if options.exclude else set()
    earlier = stored_exclusions(run.job.store, base.commits) if base else set()
    shared = _Shared(run, shelf, shelf.put(map(_exclusion_table, (now, earlier))))

    tasks: list[Callable[[], Any]] = [partial(_scatter, shared, reader, one) for one in pieces]
    for commit in base.commits if base else ():
        tasks += [partial(_scatter_keys, shared, commit.version, n) for n in commit.key_tables]
    return Round("Shuffling", tasks, partial(_after_scatter, shared, reader, pieces, at_once))


def _exclusion_table(entries: Exclusions) -> pa.Table:
    split, key = (pa.array([one[n] for one in entries], pa.large_string()) for n in (0, 1))
    return pa.table({"split": split, "key": key})


def _scatter(shared: _Shared, reader: PieceReader, piece: Piece) -> _Scattered:
    shelf, options, exclusions = shared.shelf, shared.run.options, shared.load_exclusions()
    result = _Scattered([], [], [])

    def tables() -> Iterator[pa.Table]:
        for inventory in reader.inventories(shelf.joined(piece.sections)):
            result.inventories.append(replace(inventory, table=None))
            if len(inventory.table):
                yield parts.with_names_coded(with_order(inventory.table, options))

    for bundle in bundles(tables(), len, shelf.piece_rows, shelf.piece_rows):
        # Files that disagree on a column's type are refused once all have been read.
        for _, alike in groupby(bundle, lambda table: table.schema):
            rows = pa.concat_tables(alike)
            witnesses = parts.with_names_coded(witnesses_of(rows, options, exclusions))
            result.witnesses.extend(shelf.put([witnesses]))
            result.piles.append(_pile(shelf, rows, parts.with_names_coded))
    return result


def _scatter_keys(shared: _Shared, version: int, name: str) -> list[_StoredPile]:
    """Send a key table's rows to this run's parts, whose number, seed and root may be others."""
    run, shelf, base = shared.run, shared.shelf, plan_steps.base_of(shared.run)
    assert base
    batches = table_rows(run, base, base.commits[version - 1], name)
    piles = []
    for bundle in bundles(batches, lambda one: len(one.rows), shelf.piece_rows, shelf.piece_rows):
        for renamed in (False, True):
            if tables := [one.rows for one in bundle if one.renamed == renamed]:
                rows = with_order(pa.concat_tables(tables), run.options)
                pile = _pile(shelf, rows, lambda table: table.drop_columns(ORDER))
                piles.append(_StoredPile(version, renamed, pile))
    return piles


def _pile(shelf: Shelf, rows: pa.Table, prepare: Callable[[pa.Table], pa.Table]) -> Pile:
    rows = rows.unify_dictionaries().combine_chunks()
    buckets = parts.by_bucket(rows[ORDER].to_numpy())
    sections = shelf.put(prepare(rows.take(at)) for at in buckets.values())
    return dict(zip(buckets, sections, strict=True))


def _after_scatter(
    shared: _Shared, reader: PieceReader, pieces: list[Piece], at_once: AtOnce, results: list[Any]
) -> Round | Run:
    run, shelf = shared.run, shared.shelf
    scattered: list[_Scattered] = results[: len(pieces)]
    stored: list[_StoredPile] = [pile for piles in results[len(pieces) :] for pile in piles]
    source = reader.joined([one for result in scattered for one in result.inventories])
    piles = [pile for result in scattered for pile in result.piles]
    if not (images := sum(section.rows for pile in piles for section in pile.values())):
        raise plan_steps.empty_source(run, source.ignored)
    _check_size(run, images)
    if images <= shelf.part_images or _needs_all(run.options):
        source.table = parts.without_repeats(shelf.joined(_sections(piles, 0, 1)))
        return at_once(run, plan_steps.base_of(run), source)

    exclusions, witnesses = shared.load_exclusions(), list[pa.Table]()
    for table in shelf.get(section for result in scattered for section in result.witnesses):
        witnesses = [witnesses_of(concatenated([*witnesses, table]), run.options, exclusions)]
    count = parts.part_count(images, shelf.part_images)
    sections = shelf.put([parts.with_names_coded(parts.without_repeats(witnesses[0]))])
    shared = replace(shared, source=source, witnesses=sections, parts=count)
    _select_witnesses(shared, plan_steps.base_of(run))  # most refusals need no more than these

    def task(part: int) -> Callable[[], Any]:
        keys: dict[tuple[int, bool], list[Section]] = {}
        for version, renamed, pile in stored:
            keys.setdefault((version, renamed), []).extend(_sections([pile], part, count))
        return partial(_sift, shared, part, _sections(piles, part, count), keys)

    listing = [section for piece in pieces for section in piece.sections]
    scatter = _sections([*piles, *(one.pile for one in stored)], 0, 1)
    one_of_each_file = list({section.file: section for section in scatter}.values())
    then = partial(_after_sift, shared, one_of_each_file)
    return Round("Sorting", list(map(task, range(count))), then, listing)


def _sections(piles: Sequence[Pile], part: int, count: int) -> list[Section]:
    return [pile[b] for pile in piles for b in keys.buckets_of(part, count) if b in pile]


def _needs_all(options: PackOptions) -> str | None:
    """Return an option under which one image's fate depends on the very keys of the others."""
    return "--stratify" if options.stratify else "--attach" if options.attach else None


def _check_size(run: Run, images: int) -> None:
    if (option := _needs_all(run.options)) and images > limits.MAX_IMAGES:
        instead = " Or leave it out: --split alone comes close in every large class."
        raise UsageError(
            f"The source has {images:,} images, and {option} takes up to {limits.MAX_IMAGES:,} in "
            "one run. Pack a part of it, then add the others with --append and the same "
            f"--image-root.{instead * (option == '--stratify')}"
        )
    limits.check_total(images)


def _select_witnesses(shared: _Shared, base: Manifest | None) -> Selection:
    return shared.select(base, shared.inventory(shared.shelf.joined(shared.witnesses)))


# Sift


class _Sifted(NamedTuple):
    tally: Tally  # its census is on the shelf
    census: list[Section]
    chosen: parts.Packed  # and its rows
    rows: list[Section]
    weights: dict[str, Section]  # by split
    bytes: Counter[str]


def _sift(
    shared: _Shared,
    part: int,
    sections: list[Section],
    stored: Mapping[tuple[int, bool], list[Section]],  # by version, and whether renamed
) -> _Sifted:
    run, shelf, base = shared.run, shared.shelf, plan_steps.base_of(shared.run)
    ours = parts.Part(part, shared.parts, recorded_options.recorded(run.options)["seed"])

    def stored_rows() -> Iterator[StoredRows]:
        most = max(1, shelf.piece_rows // 2)
        for (version, renamed), its_sections in stored.items():
            assert base
            for bundle in bundles(its_sections, lambda section: section.rows, most, most):
                rows = shelf.joined(bundle).sort_by("key")
                yield StoredRows(base.commits[version - 1], rows, renamed)

    inventory = shared.inventory(ours.strangers(shelf.joined(shared.witnesses)))
    if sections:
        inventory.table = concatenated(
            [parts.without_repeats(shelf.joined(sections)), inventory.table]
        )
    selection = shared.select(base, inventory)
    # The final classes differ only if some new name is left with no image: a byte in some records.
    classes, numbers = selection.drop_witnesses(ours.holds)
    tally = plan_steps.sift(run, base, selection, stored_rows())
    census = shelf.put([tally.census])
    tally = replace(tally, census=tally.census.schema.empty_table())

    chosen = selection.chosen()
    chosen.number_labels(numbers)
    packed, rows = parts.pack(chosen)
    if base and not run.options.append:  # it only checks the dataset
        return _Sifted(tally, census, packed, [], {}, Counter())
    weights = chosen.weights(classes, run.options.resize)
    tables = shelf.put(pa.table({"bytes": sizes}) for sizes in weights.values())
    return _Sifted(
        tally,
        census,
        packed,
        shelf.put(columns.slices(rows, _ROWS_PER_SECTION) if len(rows) else [rows]),
        dict(zip(weights, tables, strict=True)),
        Counter({split: int(sizes.sum()) for split, sizes in weights.items()}),
    )


def _weights(shelf: Shelf, sifted: _Sifted, split: str) -> Numbers:
    if split not in sifted.weights:
        return np.zeros(0, np.int64)
    return np.asarray(shelf.joined([sifted.weights[split]])["bytes"].to_numpy())


def _after_sift(shared: _Shared, spent: list[Section], sifted: list[_Sifted]) -> Round | Run:
    shelf, base = shared.shelf, plan_steps.base_of(shared.run)
    selection = _select_witnesses(shared, base)
    tally = reduce(add, (replace(one.tally, census=shelf.joined(one.census)) for one in sifted))
    run, verdict = plan_steps.decide(shared.run, base, selection, tally)
    if verdict is None:
        return run
    recorded = recorded_options.recorded(run.options)
    if tally.rows <= shelf.part_images:  # an append of a few images, which format 1 can hold
        rows = shelf.joined(section for one in sifted for section in one.rows)
        chosen = parts.united([one.chosen for one in sifted], rows, recorded["seed"])
        return plan_steps.deal_alone(run, base, verdict, chosen)

    sizes = sum((one.bytes for one in sifted), Counter[str]())
    totals = {split: (tally.to_pack[split], sizes[split]) for split in sorted(sizes)}
    numbers = shard_numbers(totals, selection.found.splits, recorded, base, verdict.warnings)
    shares = {
        split: levelling.share_out(
            split, shards, *totals[split], (_weights(shelf, one, split) for one in sifted)
        )
        for split, shards in numbers.items()
    }
    plan = new_id(run.version)
    tasks: list[Callable[[], Any]] = [
        partial(_deal, shared, plan, one, verdict.numbers, {s: shares[s][part] for s in shares})
        for part, one in enumerate(sifted)
    ]
    return Round("Dealing", tasks, partial(_after_deal, run, verdict, plan), spent)


# Deal


def _deal(
    shared: _Shared, plan: str, sifted: _Sifted, numbers: Any, shares: Mapping[str, levelling.Share]
) -> PartFiles:
    shelf = shared.shelf
    chosen: Chosen = parts.unpack(sifted.chosen, shelf.get(sifted.rows))
    chosen.number_labels(numbers)
    chosen.deal({split: _weights(shelf, sifted, split) for split in sifted.weights}, shares)
    return write_part(shared.run, plan, chosen, alone=False)


def _after_deal(run: Run, verdict: plan_steps.Verdict, plan: str, dealt: list[PartFiles]) -> Run:
    records = sum(task.records for part in dealt for _, task in part.shards)
    if records != verdict.tally.to_pack.total():
        raise ShardkitError("The runner lost a part of the plan. Use another runner.")
    return plan_steps.claim(run, plan_steps.base_of(run), verdict, plan, lambda: dealt, alone=False)
