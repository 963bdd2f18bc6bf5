"""Raw files against shards, by `shardkit bench`: on local disk, and on simulated Cloud Storage.

python -m benchmarks.harness [--sets photos] [--only local cloud] [--latencies 20] [--seconds 60]
                             [--readers python torch] [--out FOLDER] [--chart FILE]

The chart is the training race on local disk. It is drawn if both sets ran there, or with --chart.
"""

from __future__ import annotations

import argparse
import os
import selectors
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import quote, urlsplit

import shardkit
from benchmarks import measure, sets
from shardkit.bench import tables
from shardkit.bench.cases import READERS
from shardkit.bench.findings import row_name
from shardkit.bench.report import markdown_table
from shardkit.bench.results import Comparison, of_work
from shardkit.pages import charts
from shardkit.pages.numbers import number, percent, ratio
from shardkit.storage import available_cores
from tests.support.gcs_server import ServerProcess

CHART = Path(__file__).parents[1] / "docs" / "images" / "bench.svg"

_CLOUD_SHARE = 0.4  # of --seconds, since only the Python reader runs there
_PROBE_SECONDS = 1.0
_PROBE_FILES = 2000
_PROBE_RANGE = 1 << 20


class Run(NamedTuple):
    name: str
    result: shardkit.Benchmark
    latency_ms: int | None = None  # None on local disk
    capacity: dict[str, float] | None = None  # of the server, in images a second for each side

    @property
    def storage(self) -> str:
        return "local disk" if self.latency_ms is None else f"simulated {self.latency_ms} ms"


def local(name: str, given: argparse.Namespace) -> Run:
    result = shardkit.benchmark(
        sets.packed(name),
        source=sets.source(name),
        out=given.out and given.out / f"{name}-local",
        seconds=given.seconds,
        readers=given.readers,
    )
    return Run(name, result)


def cloud(name: str, given: argparse.Namespace) -> Iterator[Run]:
    buckets = {"source": sets.source(name), "shards": sets.packed(name)}
    for folder in buckets.values():  # the server must not be the one that waits for the disk
        measure.warm(folder)
    with ServerProcess(buckets) as server:
        capacity = server_capacity(server.url, name)
    for latency in given.latencies:
        with (
            ServerProcess(buckets, latency=latency / 1000) as server,
            patch.dict(os.environ, server.environment()),
        ):
            result = shardkit.benchmark(
                "gs://shards",
                source="gs://source",
                out=given.out and given.out / f"{name}-simulated-{latency}ms",
                seconds=given.seconds * _CLOUD_SHARE,
                readers=["python"],
                anonymous=True,
            )
        yield Run(name, result, latency, capacity)


def server_capacity(url: str, name: str) -> dict[str, float]:
    """Return the images a second that the server can send to a client that does almost nothing."""
    source, extent = sets.source(name), sets.extent(name)
    paths = islice(source.glob("*/*.jpg"), _PROBE_FILES)
    files = [_get("source", str(path.relative_to(source))) for path in paths]
    ranges = [
        _get("shards", shard.name, f"Range: bytes={start}-{start + _PROBE_RANGE - 1}\r\n")
        for shard in sets.packed(name).glob("*.tfrecord")
        for start in range(0, shard.stat().st_size, _PROBE_RANGE)
    ]
    return {
        "raw": _flood(url, files, 32, _PROBE_SECONDS)[0],
        "shards": _flood(url, ranges, 8, _PROBE_SECONDS)[1] * extent.files / extent.bytes,
    }


def _get(bucket: str, name: str, headers: str = "") -> bytes:
    path = f"/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}?alt=media"
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode()


def _flood(
    url: str, requests: Sequence[bytes], connections: int, seconds: float
) -> tuple[float, float]:
    """Keep a request in flight on each connection. Return replies and bytes a second."""
    address, upcoming, buffer = urlsplit(url), cycle(requests), bytearray(_PROBE_RANGE)
    owed: dict[socket.socket, int] = {}
    replies = received = 0
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(connections):
            line = stack.enter_context(socket.create_connection((address.hostname, address.port)))
            selector.register(line, selectors.EVENT_READ, line)
            line.sendall(next(upcoming))
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            for key, _ in selector.select(seconds):
                line = key.data
                got = line.recv_into(buffer)
                if not owed.get(line):
                    head = bytes(buffer[: buffer.index(b"\r\n\r\n", 0, got) + 4])
                    if not head.startswith(b"HTTP/1.1 20"):
                        raise SystemExit(f"The server refused a request: {head!r}")
                    length = head.partition(b"\r\nContent-Length:")[2].split()[0]
                    owed[line] = len(head) + int(length)
                owed[line] -= got
                received += got
                if not owed[line]:
                    replies += 1
                    line.sendall(next(upcoming))
    if replies < connections:
        raise SystemExit("The server hardly answered. Use a quieter machine.")
    return replies / elapsed, received / elapsed


def raw_ceiling(race: Comparison, latency_ms: int) -> float:
    """Return the most raw files a second that this client could read from a server that costs
    nothing: it is held to its requests in flight, and to the CPU that it spends on each."""
    in_flight = max(trial.concurrency for trial in race.sweep)
    return min(in_flight * 1000 / latency_ms, available_cores() / race.raw.cpu_seconds_per_image)


def lower_bounds(runs: Sequence[Run]) -> tables.Table:
    """The server shares the cores, and holds back both sides. So the gain that can be claimed is
    what shards reached in spite of it, over what raw files could reach without it."""
    rows = []
    for run in runs:
        if run.capacity and run.latency_ms:
            [race] = of_work(run.result.comparisons, "bytes")
            raw, shards = race.raw.images_per_second, race.shards.images_per_second
            ceiling = max(raw, raw_ceiling(race, run.latency_ms))
            used = percent(raw / run.capacity["raw"]), percent(shards / run.capacity["shards"])
            figures = *map(number, (raw, ceiling, shards)), ratio(shards / ceiling)
            rows.append([run.name, run.storage, *figures, " / ".join(used)])
    header = ["set", "storage", "raw files", "raw files, at most", "shards, at least"]
    header += ["gain, at least", "server's capacity used, raw / shards"]
    return tables.Table("Bytes only from the simulated bucket, images a second", header, rows, 2)


def chart(runs: Sequence[Run]) -> str:
    races = {
        f"{row_name(race.case).removesuffix(' training')}, {run.name}": race
        for run in runs
        for race in of_work(run.result.comparisons, "decode")
    }
    sides = {
        "shards": [race.shards for race in races.values()],
        "raw files": [race.raw for race in races.values()],
    }
    drawn = charts.grouped_bars(
        list(races),
        {side: [f.images_per_second for f in its] for side, its in sides.items()},
        ranges={side: [(f.slowest, f.fastest) for f in its] for side, its in sides.items()},
        title="How fast training is fed from shards and from raw files",
        x_label=f"shuffled random crops of 224 pixels a second, on {available_cores()} cores",
        width=7.5,
    )
    return str(drawn)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sets", nargs="+", choices=sets.COUNTS, default=list(sets.COUNTS))
    parser.add_argument("--only", nargs="+", choices=["local", "cloud"], default=["local", "cloud"])
    parser.add_argument("--latencies", nargs="+", type=int, default=[1, 20, 60], metavar="MS")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--seconds", type=float, default=60, help="for each set on local disk")
    parser.add_argument("--out", type=Path, help="keep each run's report in this folder")
    parser.add_argument("--chart", type=Path)
    given = parser.parse_args()
    runs: list[Run] = []
    for name in given.sets:
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        if "local" in given.only:
            runs.append(local(name, given))
        if "cloud" in given.only:
            runs += cloud(name, given)

    for run in runs:
        print(f"### {run.name}, {run.storage}, in {run.result.seconds:.0f} s\n")
        for table in (tables.summary, tables.rounds, tables.stragglers):
            print(markdown_table(table(run.result)), end="\n\n")
        print("".join(f"- {remark}\n" for remark in tables.remarks(run.result)))
    if (bounds := lower_bounds(runs)).rows:
        print(f"### {bounds.title}\n\n{markdown_table(bounds)}")
    on_disk = [run for run in runs if run.latency_ms is None]
    if on_disk and (given.chart or len(on_disk) == len(sets.COUNTS)):
        (given.chart or CHART).write_text(chart(on_disk), "utf-8")


if __name__ == "__main__":
    main()
