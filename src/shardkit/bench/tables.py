"""The results as rows of text, for the terminal, Markdown and HTML alike."""

from __future__ import annotations

from typing import NamedTuple

from shardkit.bench.accelerators import COUNTS, PREFETCHED_BATCHES
from shardkit.bench.cases import BATCH_SIZE, READERS, SIDE_NAMES, SIDES
from shardkit.bench.findings import row_name
from shardkit.bench.results import Benchmark, Comparison, Figures, of_work
from shardkit.pages.numbers import compact, dollars, duration, number, percent, ratio
from shardkit.text import counted, format_size


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    left: int  # how many columns are text
    note: str = ""  # how to read it, for someone who has not seen the manual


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
    note = (
        "Raw files are your image files as they are. Shards hold the same images in a few large "
        "files. Each row is a race between the two, and a gain of 2x means twice the images a "
        "second. The training rows read images and decode them, which turns a file into pixels. "
        '"Same decoder" decodes alike on both sides, so it shows the gain from storage alone. '
        '"Bytes only" reads without decoding, as you would if the GPU decodes. "Even" means no '
        'real difference, and "inconclusive" that the timings varied too much to tell.'
    )
    return Table("The results in numbers", header, rows, 1, note)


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
    header = ["GPUs training together", *(f"{count:,}" for count in COUNTS)]
    pace = (
        "Each is taken to be just as fast as raw files are on average. So 0% there means that they "
        "arrive steadily, and not that they keep up with your GPUs: for that, give --consume."
    )
    if result.settings.consume:
        pace = f"Each is taken to train on {number(result.settings.consume)} images a second."
    note = (
        "The share of their time that GPUs would spend waiting for images. This is simulated, not "
        "measured. GPUs that train one model all wait for the slowest of them, so the more there "
        f"are, the more a rare delay costs. {pace} Each gets a machine like this one, with the "
        f"delays measured here, which loads at least {PREFETCHED_BATCHES} batches ahead. Real "
        "waits may be longer: storage can slow down under many machines, and a short run misses "
        "the rarest delays."
    )
    return Table("Projected idle time, on raw files / on shards", header, rows, 1, note)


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
    note = (
        "Each race was run in rounds, of at least the images shown. The speeds are images a "
        "second: the median of the rounds, with the slowest and the fastest in brackets. The "
        "true gain lies in its brackets with 90% confidence. A side wins if it leads by 10% or "
        "more, and that range does not include 1x."
    )
    return Table("How sure are the results?", header, rows, 1, note)


def costs(result: Benchmark) -> Table:
    header = ["race", "loaded with", "threads or workers", "MB a second", "CPU time an image"]
    header += ["first batch", "usual wait", "long wait", "one epoch"]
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
    note = (
        "Each race has a line for raw files, and then one for shards. Images come in batches of "
        f"{BATCH_SIZE}, and a wait is the time from one to the next. Half of the waits are shorter "
        "than the usual one, and 99 in 100 are shorter than the long one. An epoch is one pass "
        "over all the images at the measured speed."
    )
    return Table("What does loading cost, and how long are the waits?", header, rows, 2, note)


def requests(result: Benchmark) -> Table:
    rows = [
        [SIDE_NAMES[side], f"{figures.epoch_requests:,}", dollars(figures.epoch_dollars)]
        for race in result.comparisons[:1]
        for side, figures in zip(SIDES, (race.raw, race.shards), strict=True)
    ]
    note = (
        "Google Cloud Storage charges for each request to read. This estimate counts one for each "
        "raw file, and for shards one for each index and each block that the loader shuffles, at "
        "the list price of the Standard class. Storage and the network are not included."
    )
    title = "What would one epoch cost in Cloud Storage requests?"
    return Table(title, ["from", "requests", "price"], rows, 1, note)


def advice(result: Benchmark) -> Table:
    rows = [
        [
            SIDE_NAMES[item.side] + (", read and decoded" if item.decode else ", only read"),
            "nothing" if item.limit == "none" else item.limit,
            percent(item.idle_share),
            number(item.accelerators),
        ]
        for item in result.advice
    ]
    title = f"Would a GPU that takes {number(result.settings.consume or 0)} images/s have to wait?"
    header = ["from", "held back by", "time spent waiting", "GPUs kept busy"]
    note = (
        "Worked out from the fastest way of loading on each side. The last column is how many such "
        "GPUs this machine could supply with images: below 1, even one has to wait."
    )
    return Table(title, header, rows, 2, note)


def of_report(result: Benchmark) -> list[Table]:
    makers = summary, stragglers, advice, rounds, costs, requests
    return [table for make in makers if (table := make(result)).rows]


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
