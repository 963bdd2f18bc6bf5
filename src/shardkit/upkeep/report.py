"""`report`: one page on a dataset, of bounded size and made in bounded time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardkit.format.manifest import Manifest
from shardkit.options import flag
from shardkit.pages import render
from shardkit.planning.settings import DEFAULTS, shaped_by
from shardkit.progress import reporting
from shardkit.reading.manifests import load_manifest
from shardkit.sources import columns
from shardkit.stages.job import Location
from shardkit.storage import Access, open_store
from shardkit.upkeep import auditing, figures
from shardkit.upkeep.census import take_census
from shardkit.upkeep.figures import short, spread
from shardkit.upkeep.outputs import checked_output, write_output
from shardkit.upkeep.thumbnails import Spot, thumbnails

MAX_RECORDS = 2_000_000
MAX_SHARDS = 2_000

_COLUMNS = (*auditing.COLUMNS, "width", "height", "image_length", "note")
_SHEET = 48
_CONVERTED = 12
_SETS = 4
_MEMBERS = 3
_COMMITS = 20


class Card(NamedTuple):
    spot: Spot
    title: str
    key: str
    detail: str


def report(
    dest: Location,
    out: Location,
    *,
    anonymous: bool = False,
    billing_project: str | None = None,
    progress: bool = False,
) -> str:
    """Write one self-contained HTML page on a dataset to `out`, and return its full path.

    Past two million records or 2,000 shards it looks at a sample of the shards, and says so.
    """
    access = Access(anonymous, billing_project)
    store = open_store(dest, access)
    manifest = load_manifest(store)
    path = checked_output(out, store, manifest)
    with reporting(progress) as display:
        census = take_census(store, manifest, _sample(manifest), _COLUMNS, display)
        audit, _ = auditing.audit_census(store.url, manifest, census)
        sheet = _cards(manifest, census, _sheet_rows(census))
        converted = _cards(manifest, census, _converted_rows(census))
        findings = {
            name: [_members(members) for members in getattr(audit, name).examples[:_SETS]]
            for name in ("leaks", "group_leaks", "conflicts", "duplicates")
        }
        cards = [*sheet, *converted, *(c for sets in findings.values() for s in sets for c in s)]
        pictures = thumbnails(store, manifest, (card.spot for card in cards), display)
        page = render(
            "dataset.html",
            **_overview(manifest),
            name=store.url.rpartition("/")[2],
            audit=audit,
            findings=findings,
            small_classes=[
                f"{short(name, 60)} ({count})"
                for name, count in list(audit.small_classes.items())[: figures.MOST_ROWS]
            ],
            small_limit=auditing.SMALL_CLASS,
            sheet=sheet,
            converted_cards=converted,
            pictures=pictures,
            classes=figures.class_section(manifest.classes, figures.class_counts(manifest, census)),
            image_figures=figures.image_figures(census),
            skipped_examples=figures.skipped_examples(store),
        )
    write_output(path, [page.encode()], access)
    return path


def _sample(manifest: Manifest) -> dict[str, Sequence[int]]:
    """Choose shards within the limits. Small splits go first, and leave what they do not need."""
    records, room = MAX_RECORDS, MAX_SHARDS
    chosen: dict[str, Sequence[int]] = {}
    splits = figures.largest_splits(manifest, MAX_SHARDS)
    for left in range(len(splits), 0, -1):
        shards = manifest.splits[splits[left - 1]]
        fitting = len(shards) * (records // left) // sum(shard.records for shard in shards)
        numbers = spread(len(shards), max(min(fitting, room // left), 1)).tolist()
        chosen[splits[left - 1]] = numbers
        records -= sum(shards[number].records for number in numbers)
        room -= len(numbers)
    return chosen


def _overview(manifest: Manifest) -> dict[str, Any]:
    """Return what the manifest alone says."""
    shards = [shard for split in manifest.splits.values() for shard in split]
    converted = sum((Counter(commit.converted) for commit in manifest.commits), Counter[str]())
    last = manifest.commits[-1]
    return {
        "manifest": manifest,
        "records": sum(shard.records for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.data.bytes for shard in shards),
        "split_rows": figures.split_rows(manifest),
        "shard_figures": figures.shard_figures(manifest),
        "converted": converted.total(),
        "converted_rows": figures.count_rows(converted),
        "left_out": sum(last.left_out.values()),
        "left_out_rows": figures.count_rows(last.left_out),
        "ignored_rows": figures.count_rows(last.ignored),
        "undecoded": any(commit.options.get("check") == "header" for commit in manifest.commits),
        "commit_rows": [
            [
                commit.version,
                short(", ".join(commit.source), 200),
                short(_chosen(shaped_by(commit)), 600),
                f"{sum(commit.shards.values()):,}",
            ]
            for commit in manifest.commits[-_COMMITS:]
        ],
    }


def _chosen(options: Mapping[str, Any]) -> str:
    changed = (f"{flag(name)} {v}" for name, v in options.items() if v != DEFAULTS.get(name))
    return ", ".join(changed) or "the defaults"


def _sheet_rows(census: pa.Table) -> list[int]:
    """Stored order is shuffled, so evenly spaced records are a fair sample."""
    rows = spread(len(census), _SHEET)
    return list(rows[np.argsort(census["label"].to_numpy()[rows], kind="stable")].tolist())


def _converted_rows(census: pa.Table) -> list[int]:
    """Choose one record of each kind of conversion, and then more."""
    notes, _ = columns.codes(census["note"])
    rows = np.flatnonzero(notes >= 0)
    firsts = rows[np.unique(notes[rows], return_index=True)[1]]
    return list(dict.fromkeys([*firsts.tolist(), *rows[:_CONVERTED].tolist()]))[:_CONVERTED]


def _cards(manifest: Manifest, census: pa.Table, rows: Sequence[int]) -> list[Card]:
    splits, names, cards = list(manifest.splits), [*manifest.classes, None], []
    for number in rows:
        (row,) = census.slice(number, 1).to_pylist()
        split, size = splits[row["split"]], f"{row['width']}\N{MULTIPLICATION SIGN}{row['height']}"
        spot = split, row["position"]
        cards.append(_card(spot, names[row["label"]], row["key"], size, row["note"]))
    return cards


def _members(members: Sequence[auditing.Member]) -> list[Card]:
    return [
        _card((m.split, m.position), m.class_name, m.key, m.group and f"group {m.group}")
        for m in members[:_MEMBERS]
    ]


def _card(spot: Spot, class_name: str | None, key: str, *details: str | None) -> Card:
    title = "no label" if class_name is None else short(class_name, 60)
    return Card(spot, title, short(key), short(", ".join(filter(None, (spot[0], *details)))))
