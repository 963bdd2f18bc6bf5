"""`shardkit bench`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from shardkit.cli.common import DEST, JSON, cloud_options, show, show_json, show_table
from shardkit.cli.help import Command
from shardkit.errors import UsageError

if TYPE_CHECKING:
    from shardkit.bench.results import Benchmark


@click.command("bench", cls=Command)
@DEST
@click.option("--source", metavar="FOLDER", help="Where the raw files are, if they have moved.")
@click.option("--out", metavar="FOLDER", help="Write results.json, report.md and report.html here.")
@click.option("--seconds", default=60.0, metavar="N", help="About how long to run.")
@click.option(
    "--repeats", default=3, metavar="N", help="Trials of each side at its best concurrency."
)
@click.option(
    "--readers",
    default="python,tensorflow,torch",
    metavar="NAMES",
    help="The readers to time, with commas.",
)
@click.option("--concurrency", metavar="N,N,...", help="The levels to sweep, such as 1,8,64.")
@click.option(
    "--consume", type=float, metavar="RATE", help="Images/s that one accelerator takes, for advice."
)
@JSON
@cloud_options
def command(
    dest: str,
    source: str | None,
    out: str | None,
    seconds: float,
    repeats: int,
    readers: str,
    concurrency: str | None,
    consume: float | None,
    json: bool,
    anonymous: bool,
    billing_project: str | None,
) -> None:
    """Measure how much faster shards read than the raw files."""
    from shardkit.bench.run import benchmark

    result = benchmark(
        dest,
        source=source,
        out=out,
        seconds=seconds,
        repeats=repeats,
        readers=[name.strip() for name in readers.split(",")],
        concurrency=() if concurrency is None else _levels(concurrency),
        consume=consume,
        anonymous=anonymous,
        billing_project=billing_project,
        progress=True,
    )
    if json:
        show_json(result)
    else:
        show_result(result, out)
    if not result.comparisons:
        raise SystemExit(1)


def show_result(result: Benchmark, out: str | None, *, brief: bool = False) -> None:
    from shardkit.bench import tables

    for table in tables.tables(result)[: 1 if brief else None]:
        show(table.title)
        show_table(table.header, table.rows, left=table.left)
        show()
    if result.comparisons:
        show(tables.sampled(result))
    for remark in tables.remarks(result):
        show(remark)
    show()
    show(result.verdict)
    if out:
        show(f"Report: {os.path.join(out, 'report.html')}")


def _levels(text: str) -> list[int]:
    try:
        return [int(level) for level in text.split(",")]
    except ValueError:
        raise UsageError(f"--concurrency takes numbers such as 1,8,64, not {text!r}.") from None
