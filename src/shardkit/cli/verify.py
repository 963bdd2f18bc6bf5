"""shardkit verify"""

from __future__ import annotations

import shlex

import click

import shardkit
from shardkit.cli.common import DEST, JSON, cloud_options, show, show_json, warn
from shardkit.cli.help import Command
from shardkit.text import counted, format_size


@click.command("verify", cls=Command)
@DEST
@click.option("--quick", is_flag=True, help="Check only names, sizes and indexes, not the images.")
@JSON
@cloud_options
def command(
    dest: str, quick: bool, json: bool, anonymous: bool, billing_project: str | None
) -> None:
    """Check that no file of a dataset is missing or damaged.

    It reads every byte and writes nothing. The exit status is 1 if it finds damage, which
    `shardkit repair` can mend.
    """
    result = shardkit.verify(
        dest, quick=quick, anonymous=anonymous, billing_project=billing_project, progress=True
    )
    for warning in result.warnings:
        warn(f"Warning: {warning}")
    if json:
        show_json(result)
    elif result.ok:
        checked = (
            "sizes and indexes match; shards were not read" if quick else "all checksums match"
        )
        show(
            f"OK: {counted(result.records, 'record')} in {counted(result.shards, 'shard')}, "
            f"{format_size(result.bytes)}; {checked}."
        )
    else:
        for problem in result.problems:
            show(problem.message)
        mendable = any(problem.fault != "stray" for problem in result.problems)
        advice = f" Run `shardkit repair {shlex.quote(result.path)}`." * mendable
        show(f"{counted(len(result.problems), 'problem')}.{advice}")
    raise SystemExit(0 if result.ok else 1)
