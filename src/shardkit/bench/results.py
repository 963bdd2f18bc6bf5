"""What a run found. `dataclasses.asdict` of a Benchmark is the content of results.json."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Literal

import numpy as np

from shardkit.bench.cases import SIDES, Case, Settings, Side
from shardkit.bench.race import Race
from shardkit.bench.trials import Trial
from shardkit.loading.options import Options
from shardkit.loading.order import block_size
from shardkit.storage import request_price

FORMAT = "shardkit-bench"

Winner = Literal["shards", "raw", "even", "inconclusive"]

_MARGIN = 1.1  # by which a side must lead to win
_EVEN_WITHIN = 1.2
_DOUBT_OF_ONE_ROUND = 1.5
# Student's t for 90% confidence, from 2 rounds up. More rounds use the last.
_STUDENT = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The split that an epoch stands for, and the sample that trials drew on."""

    dataset: str
    source: str
    split: str
    records: int
    bytes: int
    shards: int
    sampled_images: int
    sampled_shards: int
    converted_images: int  # of the sample
    same_storage: bool  # one file system, or Cloud Storage on both sides
    packed_from: str | None = None  # set if that had no raw files, so the sample was unpacked


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One side at its best concurrency: medians over the repeats, and the range of the rate."""

    pipeline: str
    concurrency: int  # 0 for shardkit's loaders, which run with their defaults
    images_per_second: float
    slowest: float
    fastest: float
    megabytes_per_second: float
    cpu_seconds_per_image: float
    first_batch_seconds: float
    wait_p50_seconds: float | None  # None where no trial had a second batch
    wait_p99_seconds: float | None
    epoch_seconds: float
    epoch_requests: int
    epoch_dollars: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    case: Case
    images: int  # that both sides read in each trial; a much faster side reads more as well
    cold_confirmed: bool | None
    raw: Figures
    shards: Figures
    speedup: float
    speedup_range: tuple[float, float]  # 90% confidence
    winner: Winner
    sweep: list[Trial]
    playoff: list[Trial]
    trials: list[Trial]

    def side(self, side: Side) -> Figures:
        return self.raw if side == "raw" else self.shards


@dataclass(frozen=True, kw_only=True)
class Advice:
    """How one side, by its best reader, would feed accelerators."""

    side: Side
    decode: bool
    images_per_second: float
    idle_share: float
    accelerators: float
    limit: Literal["storage", "decoding", "none"]  # "none" if the accelerator never waits


@dataclass(frozen=True, kw_only=True)
class Stragglers:
    """A projection: the share of time that accelerators in lockstep would wait for images."""

    reader: str
    accelerators: int
    consume: float  # the images a second that each takes
    raw_idle_share: float
    shards_idle_share: float


@dataclass(frozen=True, kw_only=True)
class Resizing:
    """`split.loader` on a few images, as they are stored and after `pack --resize`."""

    shorter_side: int
    images: int
    images_per_second_before: float
    images_per_second: float
    speedup: float
    saved_share: float  # of the shards' bytes
    saved_bytes: int  # projected to the whole split
    command: str


@dataclass(frozen=True)
class NotRun:
    reader: str  # or "resize"
    reason: str


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    format: str = FORMAT
    format_version: int = 1
    verdict: str
    speedup: float | None  # `split.loader` over the best reader of raw files, bytes only
    training_speedups: dict[str, float]  # by reader: shards over its usual pipeline, decoded
    storage_speedup: float | None  # the part of those that is left with one decoder on both sides
    notes: list[str]
    next_steps: list[str]
    advice: list[Advice]
    stragglers: list[Stragglers]
    resizing: Resizing | None
    not_run: list[NotRun]
    scope: Scope
    settings: Settings
    started: str
    seconds: float
    machine: dict[str, str]
    versions: dict[str, str]
    comparisons: list[Comparison]


def of_work(comparisons: Sequence[Comparison], work: str) -> list[Comparison]:
    return [comparison for comparison in comparisons if comparison.case.work == work]


def compare(race: Race, scope: Scope) -> Comparison:
    raw, shards = ([trial for trial in race.trials if trial.side == side] for side in SIDES)
    evictions = [trial.evicted for trial in race.trials if trial.evicted is not None]
    speedup = median(t.rate for t in shards) / median(t.rate for t in raw)
    low, high = _confidence([ours.rate / its.rate for its, ours in zip(raw, shards, strict=True)])
    return Comparison(
        case=race.case,
        images=min(trial.images for trial in race.trials),
        cold_confirmed=all(evictions) if evictions else None,
        raw=_figures(raw, scope),
        shards=_figures(shards, scope),
        speedup=speedup,
        speedup_range=(low, high),
        winner=_winner(speedup, low, high),
        sweep=race.sweep,
        playoff=race.playoff,
        trials=race.trials,
    )


def _confidence(gains: list[float]) -> tuple[float, float]:
    """Return the range that holds the true gain, given the gain in each round."""
    if len(gains) == 1:
        return gains[0] / _DOUBT_OF_ONE_ROUND, gains[0] * _DOUBT_OF_ONE_ROUND
    logs = [math.log(gain) for gain in gains]
    doubt = _STUDENT[: len(logs) - 1][-1] * stdev(logs) / math.sqrt(len(logs))
    return math.exp(fmean(logs) - doubt), math.exp(fmean(logs) + doubt)


def _winner(speedup: float, low: float, high: float) -> Winner:
    if speedup >= _MARGIN:
        return "shards" if low > 1 else "inconclusive"
    if speedup <= 1 / _MARGIN:
        return "raw" if high < 1 else "inconclusive"
    return "even" if low >= 1 / _EVEN_WITHIN and high <= _EVEN_WITHIN else "inconclusive"


def _figures(trials: list[Trial], scope: Scope) -> Figures:
    rates = [trial.rate for trial in trials]
    waits = [wait for trial in trials for wait in trial.waits]
    p50, p99 = np.percentile(waits, [50, 99]).tolist() if waits else (None, None)
    requests = _epoch_requests(trials[0].side, scope)
    return Figures(
        pipeline=trials[0].pipeline,
        concurrency=trials[0].concurrency,
        images_per_second=median(rates),
        slowest=min(rates),
        fastest=max(rates),
        megabytes_per_second=median(trial.bytes / trial.seconds for trial in trials) / 1e6,
        cpu_seconds_per_image=median(trial.cpu_seconds / trial.images for trial in trials),
        first_batch_seconds=median(trial.first_batch_seconds for trial in trials),
        wait_p50_seconds=p50,
        wait_p99_seconds=p99,
        epoch_seconds=scope.records / median(rates),
        epoch_requests=requests,
        epoch_dollars=request_price(requests, 0),
    )


def _epoch_requests(side: Side, scope: Scope) -> int:
    if side == "raw":
        return scope.records
    block = block_size(Options(batch_size=1).start_of(0).window_bytes)
    blocks = math.ceil(scope.bytes / scope.shards / block) * scope.shards
    return scope.shards + min(blocks, scope.records)
