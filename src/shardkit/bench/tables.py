"""The results as rows of text, for the terminal, Markdown and HTML alike."""

from __future__ import annotations

from typing import NamedTuple

from shardkit.bench.accelerators import COUNTS
from shardkit.bench.cases import READERS, SIDE_NAMES, SIDES
from shardkit.bench.findings import row_name
from shardkit.bench.results import Benchmark, Comparison, Figures, of_work
from shardkit.pages.numbers import compact, dollars, duration, number, percent, ratio
from shardkit.text import counted, format_size


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    left: int  # how many columns are text


def in_order(result: Benchmark) -> list[Comparison]:
    """Return the training races first, and then those that explain them."""
    works = "decode", "same decoder", "bytes"
    return [race for work in works for race in of_work(result.comparisons, work)]


def summary(result: Benchmark) -> Table:
    rows = [
        [
            row_name(race.case),
            number(race.raw.images_per_second),
            number(race.shards.images_per_second),
            ratio(race.speedup),
            _meaning(result, race),
        ]
        for race in in_order(result)
    ]
    if resizing := result.resizing:
        smaller = f", {percent(round(resizing.saved_share, 2))} smaller"
        rows.append(
            [
                f"With --resize {resizing.shorter_side}",
                "",
                number(resizing.images_per_second),
                ratio(resizing.speedup),
                f"over these shards{smaller * (resizing.saved_share > 0)}",
            ]
        )
    header = ["images a second", "raw files", "shards", "gain", "meaning"]
    return Table("The races", header, rows, 1)


def _meaning(result: Benchmark, race: Comparison) -> str:
    if race.winner in ("even", "inconclusive"):
        return race.winner
    if race.case.work == "decode" and (storage := result.storage_speedup):
        return f"storage {ratio(storage)}, decoding {ratio(race.speedup / storage)}"
    return {"same decoder": "storage alone", "bytes": "what GPU decoding sees"}.get(
        race.case.work, ""
    )


def stragglers(result: Benchmark) -> Table:
    rows = []
    for first in range(0, len(result.stragglers), len(COUNTS)):
        its = result.stragglers[first : first + len(COUNTS)]
        shares = [(one.raw_idle_share, one.shards_idle_share) for one in its]
        cells = [" / ".join(percent(round(share, 2)) for share in pair) for pair in shares]
        rows.append([f"{READERS[its[0].reader]} at {number(its[0].consume)}/s", *cells])
    header = ["accelerators in step", *(f"{count:,}" for count in COUNTS)]
    return Table("Projected idle time, on raw files / on shards", header, rows, 1)


def rate_with_range(figures: Figures) -> str:
    low, high = compact(figures.slowest), compact(figures.fastest)
    return f"{number(figures.images_per_second)} ({low}-{high})"


def rounds(result: Benchmark) -> Table:
    rows = [
        [
            row_name(race.case),
            f"{race.images:,}",
            str(len(race.trials) // 2),
            rate_with_range(race.raw),
            rate_with_range(race.shards),
            f"{ratio(race.speedup)} ({'-'.join(map(ratio, race.speedup_range))})",
            race.winner,
        ]
        for race in in_order(result)
    ]
    header = ["race", "images", "rounds", "raw files", "shards", "gain (90% sure)", "winner"]
    return Table("Images a second: median (range)", header, rows, 1)


def costs(result: Benchmark) -> Table:
    header = ["race", "pipeline", "concurrency", "MB/s", "CPU/image", "first batch", "p50 wait"]
    header += ["p99 wait", "epoch"]
    rows = []
    for race in in_order(result):
        for side in SIDES:
            figures = race.side(side)
            times = (
                figures.cpu_seconds_per_image,
                figures.first_batch_seconds,
                figures.wait_p50_seconds,
                figures.wait_p99_seconds,
                figures.epoch_seconds,
            )
            rows.append(
                [
                    row_name(race.case) if side == "raw" else "",
                    figures.pipeline,
                    str(figures.concurrency or "default"),
                    number(figures.megabytes_per_second),
                    *("n/a" if seconds is None else duration(seconds) for seconds in times),
                ]
            )
    return Table("Costs and waits", header, rows, 2)


def requests(result: Benchmark) -> Table:
    rows = [
        [SIDE_NAMES[side], f"{figures.epoch_requests:,}", dollars(figures.epoch_dollars)]
        for race in result.comparisons[:1]
        for side, figures in zip(SIDES, (race.raw, race.shards), strict=True)
    ]
    return Table("An epoch on Cloud Storage, projected", ["from", "requests", "price"], rows, 1)


def advice(result: Benchmark) -> Table:
    rows = [
        [
            SIDE_NAMES[item.side] + (", decoded here" if item.decode else ", bytes only"),
            item.limit,
            percent(item.idle_share),
            number(item.accelerators),
        ]
        for item in result.advice
    ]
    title = f"Feeding an accelerator that takes {number(result.settings.consume or 0)} images/s"
    return Table(title, ["from", "limit", "idle", "accelerators fed"], rows, 2)


def details(result: Benchmark) -> list[Table]:
    return [table for make in (advice, rounds, costs, requests) if (table := make(result)).rows]


def sampled(result: Benchmark) -> str:
    scope = result.scope
    sizes = [trial.images for race in result.comparisons for trial in race.trials] or [0]
    span = f"{min(sizes):,} to " * (min(sizes) < max(sizes)) + counted(max(sizes), "image")
    shards = counted(scope.sampled_shards, "shard")
    return (
        f"Trials read {span} from the start of {'up to ' * (scope.sampled_shards > 1)}{shards}. "
        f"The split {scope.split} has {counted(scope.records, 'record')} "
        f"({format_size(scope.bytes)}) in {counted(scope.shards, 'shard')}."
    )


def remarks(result: Benchmark) -> list[str]:
    names = {**READERS, "resize": "--resize"}
    return [*result.notes, *(f"Not run: {names[n.reader]} ({n.reason})." for n in result.not_run)]
