"""The charts and tables of the dataset report. Each has a bounded size, whatever the dataset's."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from markupsafe import Markup

from shardkit.errors import NotFound
from shardkit.format import layout
from shardkit.format.manifest import Manifest
from shardkit.pages import charts
from shardkit.pages.numbers import compact
from shardkit.stages.summary import added_by
from shardkit.storage import Store
from shardkit.text import format_size
from shardkit.upkeep.duplicate_sets import Numbers
from shardkit.upkeep.index_rows import every_label

MOST_ROWS = 50

_SPLITS_CHARTED = len(charts.COLOURS)
_BARS = 30
_CLASS_ROWS = 1000
_POINTS = 200
_DOTS = 1500
_SKIPPED_BYTES = 1 << 20
_SKIPS_A_REASON = 8


class Figure(NamedTuple):
    heading: str
    chart: Markup
    caption: str = ""


def short(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def spread(length: int, count: int) -> Numbers:
    """Return up to `count` positions below `length`, evenly apart."""
    count = min(length, count)
    return np.arange(count) * length // max(count, 1)


def largest_splits(manifest: Manifest, count: int = _SPLITS_CHARTED) -> list[str]:
    sizes = Counter({s: sum(x.records for x in shards) for s, shards in manifest.splits.items()})
    return [split for split, _ in sizes.most_common(count)]


def split_rows(manifest: Manifest) -> list[list[str]]:
    spreads = defaultdict[str, float](float)
    for commit in manifest.commits:
        for split, added in added_by(manifest, commit.version).items():
            spreads[split] = max(spreads[split], added.byte_spread)
    rows = []
    for split in largest_splits(manifest, MOST_ROWS):
        shards = manifest.splits[split]
        records, size = sum(s.records for s in shards), sum(s.data.bytes for s in shards)
        counts = f"{records:,}", f"{len(shards):,}"
        rows.append([split, *counts, format_size(size), f"{spreads[split]:.3%}"])
    return rows


def shard_figures(manifest: Manifest) -> list[Figure]:
    sizes, counts = {}, {}
    for split in largest_splits(manifest):
        shards = manifest.splits[split]
        numbers = _with_extremes(np.array([shard.data.bytes for shard in shards]))
        sizes[split] = numbers, [shards[number].data.bytes for number in numbers]
        counts[split] = numbers, [shards[number].records for number in numbers]
    return [
        Figure(title, charts.lines(series, title=title, x_label="shard", show_y=show))
        for title, series, show in (
            ("Size of each shard", sizes, format_size),
            ("Records in each shard", counts, compact),
        )
    ]


def _with_extremes(values: Numbers) -> list[int]:
    """Thin out a long series, keeping the lowest and the highest point of each stretch."""
    stretches = np.array_split(np.arange(len(values)), min(len(values), _POINTS))
    return sorted({int(s[pick(values[s])]) for s in stretches for pick in (np.argmin, np.argmax)})


def class_counts(manifest: Manifest, index_rows: pa.Table) -> dict[str, Numbers]:
    """Return the records of each class in the largest splits. The last class is "no label"."""
    label, code = every_label(index_rows)
    size, splits = len(manifest.classes) + 1, list(manifest.splits)
    return {
        split: np.bincount(label[code == splits.index(split)] % size, minlength=size)
        for split in largest_splits(manifest)
    }


def class_section(classes: Sequence[str], counts: Mapping[str, Numbers]) -> dict[str, Any]:
    names, total = [*classes, "(no label)"], np.sum(list(counts.values()), axis=0)
    ranked = np.argsort(-total, kind="stable")[: np.count_nonzero(total)]
    room = max(_BARS // len(counts) // 2, 3)

    def bars(title: str, chosen: Numbers) -> Figure:
        series = {split: values[chosen].tolist() for split, values in counts.items()}
        labels = [short(names[number]) for number in chosen]
        return Figure(title, charts.grouped_bars(labels, series, title=title, x_label="records"))

    if len(ranked) <= 2 * room:
        figures = [bars("Records in each class", ranked)]
    else:
        figures = [bars("Largest classes", ranked[:room]), bars("Smallest classes", ranked[-room:])]
    half = _CLASS_ROWS // 2
    listed = ranked if len(ranked) <= _CLASS_ROWS else np.append(ranked[:half], ranked[-half:])
    rows = [
        [
            short(names[n], 60),
            n if n < len(classes) else "",
            *(f"{c[n]:,}" for c in counts.values()),
        ]
        for n in listed.tolist()
    ]
    header = ["class", "label", *counts]
    return {"figures": figures, "header": header, "rows": rows, "used": len(ranked)}


def image_figures(index_rows: pa.Table) -> list[Figure]:
    width, height, size = (
        index_rows[name].to_numpy() for name in ("width", "height", "image_length")
    )
    outliers = [pick(side) for side in (width, height) for pick in (np.argmin, np.argmax)]
    dots = np.append(spread(len(width), _DOTS), outliers)
    series = {"": (width[dots].tolist(), height[dots].tolist())}
    title = "Width and height"
    scatter = charts.scatter(series, title=title, x_label="width", y_label="height")
    low, high = max(int(size.min()), 1) * 0.9, max(int(size.max()), 1) * 1.1
    wide = high > 100 * low
    edges = np.geomspace(low, high, 40) if wide else np.linspace(low, high, 40)
    sizes = charts.histogram(
        edges.tolist(),
        np.histogram(size, edges)[0].tolist(),
        title="Size of the stored images",
        y_label="records",
        log_x=wide,
        show_x=format_size,
    )
    ranges = f"Width {_range(width, '{:,.0f}'.format)}; height {_range(height, '{:,.0f}'.format)}."
    return [
        Figure(title, scatter, ranges),
        Figure("Size of the stored images", sizes, f"From {_range(size, format_size)}."),
    ]


def _range(values: Numbers, show: charts.Format) -> str:
    return f"{show(values.min())} to {show(values.max())}, median {show(float(np.median(values)))}"


def count_rows(counts: Mapping[str, int]) -> list[list[str]]:
    return [[short(name), f"{n:,}"] for name, n in Counter(counts).most_common(MOST_ROWS)]


def skipped_examples(store: Store) -> list[list[str]]:
    """Return a few lines of each reason from the start of skipped.jsonl, if it can be read."""
    rows, seen = [], Counter[str]()
    with suppress(NotFound, ValueError, KeyError, TypeError):
        for line in store.range_reader(layout.SKIPPED)(0, _SKIPPED_BYTES).split(b"\n")[:-1]:
            skip = json.loads(line)
            seen[skip["reason"]] += 1
            if seen[skip["reason"]] <= _SKIPS_A_REASON:
                rows.append(
                    [short(str(skip[n]), 200) for n in ("reason", "split", "key", "detail")]
                )
    return sorted(rows)[: 2 * MOST_ROWS]
