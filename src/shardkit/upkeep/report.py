"""`report`: one page on a dataset, of bounded size and made in bounded time."""

from __future__ import annotations

import base64
import io
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from shardkit.errors import DamagedDataset
from shardkit.format.annotation_columns import BOXES, CATEGORIES, measured
from shardkit.format.manifest import Manifest
from shardkit.options import flag
from shardkit.pages import render
from shardkit.pages.charts import COLOURS
from shardkit.planning.recorded_options import DEFAULTS, shaped_by
from shardkit.progress import Progress, reporting
from shardkit.reading.manifests import load_manifest
from shardkit.reading.shards import Shards
from shardkit.sources import columns
from shardkit.stages.job import Location
from shardkit.storage import Access, Store, open_store
from shardkit.storage.threads import map_ahead
from shardkit.upkeep import report_figures as figures
from shardkit.upkeep.audit import COLUMNS, SMALL_CLASS, Member, audit_rows
from shardkit.upkeep.index_rows import class_name, read_index_rows
from shardkit.upkeep.outputs import checked_output, write_output
from shardkit.upkeep.report_figures import short, spread

Spot = tuple[str, int]
"""A split, and a record's position in it."""


MAX_RECORDS = 2_000_000
MAX_SHARDS = 2_000

_COLUMNS = (*COLUMNS, "width", "height", "image_length", "note")
# How many of each the page shows.
_SHEET = 48
_CONVERTED = 12
_SETS = 4
_MEMBERS = 3
_COMMITS = 20
_BOXES = 100
_THUMBNAIL_SIDE = 200
_MAX_SHOWN_BYTES = 32 << 20
_MAX_SHOWN_PIXELS = 80_000_000


class Card(NamedTuple):
    """A record's thumbnail and its caption."""

    spot: Spot
    title: str
    key: str
    detail: str


class Box(NamedTuple):
    place: list[float]  # x, y, width and height
    category: str
    colour: str


class Picture(NamedTuple):
    """A thumbnail, with the record's boxes in the pixels of its stored size."""

    source: str  # a data: URL, or a few words on why there is none
    size: tuple[int, int] = (1, 1)
    boxes: Sequence[Box] = ()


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
        index_rows = read_index_rows(store, manifest, _sample(manifest), _COLUMNS, display)
        audit, _ = audit_rows(store.url, manifest, index_rows)
        sheet = _cards(manifest, index_rows, _sheet_rows(index_rows))
        converted = _cards(manifest, index_rows, _converted_rows(index_rows))
        findings = {
            name: [_members(members) for members in getattr(audit, name).examples[:_SETS]]
            for name in ("leaks", "group_leaks", "conflicts", "duplicates")
        }
        cards = [*sheet, *converted, *(c for sets in findings.values() for s in sets for c in s)]
        pictures = _thumbnails(store, manifest, (card.spot for card in cards), display)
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
            small_limit=SMALL_CLASS,
            sheet=sheet,
            converted_cards=converted,
            pictures=pictures,
            box_limit=_BOXES if BOXES in measured(manifest.meta) else 0,
            classes=figures.class_section(
                manifest.classes, figures.class_counts(manifest, index_rows)
            ),
            image_figures=figures.image_figures(index_rows),
            skipped_examples=figures.skipped_examples(store),
        )
    write_output(path, [page.encode()], access)
    return path


def _sample(manifest: Manifest) -> dict[str, Sequence[int]]:
    """Choose shards within the limits. Each split gets an equal share of what smaller ones left."""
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


def _sheet_rows(index_rows: pa.Table) -> list[int]:
    """Stored order is shuffled, so evenly spaced records are a fair sample."""
    rows = spread(len(index_rows), _SHEET)
    return list(rows[np.argsort(index_rows["label"].to_numpy()[rows], kind="stable")].tolist())


def _converted_rows(index_rows: pa.Table) -> list[int]:
    """Choose one record of each kind of conversion, and then more."""
    notes, _ = columns.codes(index_rows["note"])
    rows = np.flatnonzero(notes >= 0)
    firsts = rows[np.unique(notes[rows], return_index=True)[1]]
    return list(dict.fromkeys([*firsts.tolist(), *rows[:_CONVERTED].tolist()]))[:_CONVERTED]


def _cards(manifest: Manifest, index_rows: pa.Table, rows: Sequence[int]) -> list[Card]:
    splits, cards = list(manifest.splits), []
    for number in rows:
        (row,) = index_rows.slice(number, 1).to_pylist()
        split, size = splits[row["split"]], f"{row['width']}\N{MULTIPLICATION SIGN}{row['height']}"
        spot = split, row["position"]
        cards.append(_card(spot, class_name(manifest, row), row["key"], size, row["note"]))
    return cards


def _members(members: Sequence[Member]) -> list[Card]:
    return [
        _card((m.split, m.position), m.class_name, m.key, m.group and f"group {m.group}")
        for m in members[:_MEMBERS]
    ]


def _card(spot: Spot, name: str | None, key: str, *details: str | None) -> Card:
    title = short(name, 60) if name else "no label"
    return Card(spot, title, short(key), short(", ".join(filter(None, (spot[0], *details)))))


def _thumbnails(
    store: Store, manifest: Manifest, spots: Iterable[Spot], display: Progress
) -> dict[Spot, Picture]:
    wanted = sorted(set(spots))
    splits = {split: Shards(store, manifest, split) for split in dict(wanted)}
    display.stage("Drawing thumbnails", len(wanted))
    drawn = map_ahead(
        lambda spot: _thumbnail(splits[spot[0]], spot[1]), wanted, threads=8 if store.remote else 2
    )
    result = {}
    with closing(drawn):
        for spot, picture in zip(wanted, drawn, strict=True):
            result[spot] = picture
            display.advance(1)
    return result


def _thumbnail(shards: Shards, position: int) -> Picture:
    shard, row = (int(found[0]) for found in shards.places(np.array([position])))
    index = shards.index(shard)
    if (
        index.length[row] > _MAX_SHOWN_BYTES
        or index.width[row] * index.height[row] > _MAX_SHOWN_PIXELS
    ):
        return Picture("too large to show")
    encoded = io.BytesIO()
    try:
        record = shards.record(shard, row)
        # Leave EXIF behind: a browser would apply its orientation, and training does not.
        with Image.open(io.BytesIO(record.image), formats=["JPEG"]) as image:
            image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            image.convert("RGB").save(encoded, "JPEG", quality=70, comment=b"")
    except DamagedDataset:
        return Picture("damaged: run shardkit verify")
    except (OSError, ValueError, Image.DecompressionBombError):
        return Picture("does not decode")
    source = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    boxes = _boxes(record.meta, shards.manifest) if BOXES in measured(shards.meta_types) else []
    return Picture(source, (record.width, record.height), boxes)


def _boxes(meta: Mapping[str, Any], manifest: Manifest) -> list[Box]:
    """Give each class one colour, and the first classes different ones."""
    numbers, boxes = meta.get(BOXES, [])[: 4 * _BOXES], []
    names = meta.get(CATEGORIES, []) if manifest.meta.get(CATEGORIES) == "list<string>" else []
    for at in range(len(numbers) // 4):
        place, name = numbers[4 * at : 4 * at + 4], names[at] if at < len(names) else ""
        number = manifest.classes.index(name) if name in manifest.classes else sum(name.encode())
        if all(map(math.isfinite, place)) and min(place[2:]) >= 0:
            boxes.append(Box(place, short(name, 60), COLOURS[number % len(COLOURS)]))
    return boxes
