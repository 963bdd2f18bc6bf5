"""An epoch and a pack while 1% of downloads stall, on a loopback server with simulated latency.

python -m benchmarks.stalls [--rounds 3] [--only decoded epoch small pack ranks]

A stalled reply stops half way and never goes on, so alone it would cost the 30 s time-out. Each run
is a new process, which knows nothing of how long reads take.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import shardkit
from benchmarks import measure, sets
from benchmarks.cloud import make_images, require
from shardkit.storage.gcs.connections import STALL_SECONDS
from tests.support.gcs_server import ServerProcess

LATENCY, STALLING = 0.02, 0.01
IMAGES, BATCH = 10_000, 64
RANKS, STEP_SECONDS = 1024, 0.064  # ResNet-50 on an H100, at batch 256
# This holds about as many batches of the small images as the default memory does of 256 photos.
SMALL_MEMORY = "2MB"

_EPOCH = """
import json, sys, time, shardkit, shardkit.storage.gcs.store
url, options, step_seconds = json.loads(sys.argv[1])
began, waits, keys = time.perf_counter(), [], set()
split = shardkit.open_dataset(url)["train"]
asked = time.perf_counter()
for batch in split.loader(**options):
    waits.append(time.perf_counter() - asked)
    keys.update(batch.keys)
    time.sleep(step_seconds)
    asked = time.perf_counter()
whole = len(keys) > len(split) - options["batch_size"]
print(json.dumps(dict(seconds=asked - began, whole=whole, waits=waits[1:])))
"""
_PACK = f"""
import json, sys, time, shardkit
began = time.perf_counter()
packed = shardkit.pack("gs://source", sys.argv[1]).packed
print(json.dumps(dict(seconds=time.perf_counter() - began, whole=packed == {IMAGES})))
"""


class Run(NamedTuple):
    seconds: float
    requests: int
    stalls: int
    waits: list[float]  # for each batch but the first


Compare = Callable[[str, Callable[[], object]], tuple[list[Run], list[Run]]]


def run(server: ServerProcess, code: str, argument: object) -> Run:
    before = server.counts()
    command, environment = [sys.executable, "-c", code, str(argument)], server.environment()
    result: dict[str, Any] = json.loads(
        subprocess.check_output(command, env=os.environ | environment)
    )
    require(result["whole"], "the record count")
    requests, stalls = (now - then for now, then in zip(server.counts(), before, strict=True))
    return Run(result["seconds"], requests, stalls, result.get("waits", []))


def row(task: str, clean: list[Run], stalling: list[Run]) -> str:
    seconds, requests = (
        [statistics.mean(getattr(one, field) for one in runs) for runs in (clean, stalling)]
        for field in ("seconds", "requests")
    )
    return (
        f"| {task} | {seconds[0]:.2f} s, {requests[0]:,.0f} requests "
        f"| {seconds[1]:.2f} s, {requests[1]:,.0f} requests, "
        f"{statistics.mean(one.stalls for one in stalling):.0f} stalls "
        f"| {seconds[1] / seconds[0]:.2f}x the time, "
        f"{requests[1] / requests[0] - 1:+.1%} requests |"
    )


def epoch(compare: Compare, _: Path) -> Iterator[str]:
    measure.warm(sets.packed("photos"))
    runs = compare(_EPOCH, lambda: json.dumps(["gs://photos", {"batch_size": 256}, 0]))
    yield row("Only reading an epoch of photos, default memory", *runs)


def decoded(compare: Compare, _: Path) -> Iterator[str]:
    measure.warm(sets.packed("photos"))
    options = {"batch_size": 256, "image_size": 224, "crop": "random"}
    runs = compare(_EPOCH, lambda: json.dumps(["gs://photos", options, 0]))
    yield row("An epoch of training crops of photos", *runs)


def small(compare: Compare, _: Path) -> Iterator[str]:
    """The worst case: a window is read in one round trip, so there is nothing to hide a wait."""
    runs = compare(_EPOCH, lambda: _small_epoch(0))
    yield row(f"Only reading an epoch of {IMAGES:,} small images, in {SMALL_MEMORY}", *runs)


def _small_epoch(step_seconds: float) -> str:
    return json.dumps(["gs://shards", {"batch_size": BATCH, "memory": SMALL_MEMORY}, step_seconds])


def pack(compare: Compare, work: Path) -> Iterator[str]:
    runs = compare(_PACK, lambda: tempfile.mkdtemp(dir=work))
    yield row(f"Pack {IMAGES:,} images from the bucket", *runs)


def ranks(compare: Compare, _: Path) -> Iterator[str]:
    """One rank is measured. In the simulated job, each step waits for the slowest of many."""
    clean, stalling = compare(_EPOCH, lambda: _small_epoch(STEP_SECONDS))
    yield row(
        f"One rank's epoch of small images, with steps of {STEP_SECONDS * 1000:.0f} ms",
        clean,
        stalling,
    )
    usual, ours = (synchronous_step(runs) for runs in (clean, stalling))
    # Without second requests, a step in which any rank meets a stall waits for the time-out.
    reads = RANKS * clean[0].requests / len(clean[0].waits)
    without = usual + STALL_SECONDS * (1 - (1 - STALLING) ** reads)
    yield (
        f"| Simulated: a step of {RANKS:,} ranks, each drawing one of those measured waits "
        f"| {usual * 1000:.0f} ms | {ours * 1000:.0f} ms "
        f"| {ours / usual:.2f}x the time; calculated without second requests: {without:.0f} s |"
    )


def synchronous_step(runs: list[Run]) -> float:
    """Return a step's mean seconds. This errs high: a rank that waits for another reads ahead."""
    waits, draw = [wait for one in runs for wait in one.waits], random.Random(0)
    return STEP_SECONDS + statistics.mean(max(draw.choices(waits, k=RANKS)) for _ in range(500))


def main() -> None:
    parts = {"decoded": decoded, "epoch": epoch, "small": small, "pack": pack, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folders = {"source": make_images(work / "source", IMAGES), "shards": work / "shards"}
        shardkit.pack(*folders.values(), num_shards=32, check="header")
        if {"decoded", "epoch"} & set(options.only):
            folders["photos"] = sets.packed("photos")
        servers = [
            stack.enter_context(ServerProcess(folders, latency=LATENCY, stalling=share))
            for share in (0, STALLING)
        ]

        def compare(code: str, argument: Callable[[], object]) -> tuple[list[Run], list[Run]]:
            rounds = [[run(s, code, argument()) for s in servers] for _ in range(options.rounds)]
            return [pair[0] for pair in rounds], [pair[1] for pair in rounds]

        print(f"Simulated {LATENCY * 1000:.0f} ms a request. Means of {options.rounds} runs.\n")
        print(
            f"| task | no stalls | {STALLING:.0%} of downloads stall | result |\n|---|---|---|---|"
        )
        for name in options.only:
            for line in parts[name](compare, work):
                print(line, flush=True)


if __name__ == "__main__":
    main()
