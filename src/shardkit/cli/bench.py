"""`shardkit bench`."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

import click

from shardkit.cli.common import DEST, JSON, cloud_options, show, show_json, show_table
from shardkit.cli.help import Command
from shardkit.errors import UsageError

if TYPE_CHECKING:
    from shardkit.bench.results import Benchmark


@click.command("bench", cls=Command)
@DEST
@click.option("--source", metavar="FOLDER", help="Where the raw files are now, if they have moved.")
@click.option("--out", metavar="FOLDER", help="Write report.html, report.md and results.json here.")
@click.option("--seconds", default=60.0, metavar="N", help="About how long to run.")
@click.option(
    "--repeats",
    default=3,
    metavar="N",
    help="How often to repeat each comparison; close ones get more.",
)
@click.option(
    "--readers",
    default="python,tensorflow,torch",
    metavar="NAMES",
    help="The frameworks to time, where installed.",
)
@click.option(
    "--concurrency",
    metavar="N,N,...",
    help="Numbers of threads or workers to try on the raw files.",
)
@click.option(
    "--consume",
    type=float,
    metavar="RATE",
    help="Images a second that your GPU trains on, to estimate its idle time.",
)
@click.option("--image-size", default=224, metavar="N", help="Decode to N by N pixels.")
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
    image_size: int,
    json: bool,
    anonymous: bool,
    billing_project: str | None,
) -> None:
    """Measure how much faster shards feed training than raw files.

    It loads the same images from DATASET and from the files that it was packed from, and
    changes neither. Run it on the machine that will train, while that is idle.

    \b
    Example:
      shardkit bench shards --out report
    """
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
        image_size=image_size,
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


def show_result(result: Benchmark, out: str | None) -> None:
    """Print one screen: the verdict, the rows behind it, and what to do next."""
    from shardkit.bench import tables

    _show_wrapped(result.verdict)
    if (races := tables.summary(result)).rows:
        show()
        show_table(races.header, races.rows)
    if (idle := tables.stragglers(result)).rows:
        show()
        show(idle.title)
        show_table(idle.header, idle.rows)
    show()
    for remark in tables.remarks(result):
        _show_wrapped(remark)
    for step in result.next_steps:
        show(step)  # unwrapped, so that a command can be copied
    if out:
        show(f"Report: {os.path.join(out, 'report.html')}")
    elif result.comparisons:
        show("For a report with charts and every figure, add --out FOLDER.")


def _show_wrapped(text: str) -> None:
    """Break at words on a terminal. Elsewhere a sentence stays one line, for grep."""
    width = shutil.get_terminal_size().columns
    for line in textwrap.wrap(text, width) if sys.stdout.isatty() else [text]:
        show(line)


def _levels(text: str) -> list[int]:
    try:
        return [int(level) for level in text.split(",")]
    except ValueError:
        raise UsageError(f"--concurrency takes numbers such as 1,8,64, not {text!r}.") from None
