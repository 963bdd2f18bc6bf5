"""shardkit verify"""

from __future__ import annotations

import shlex
from typing import Any

import click

import shardkit
from shardkit.cli.common import JSON, cloud_options, paths_and_beam_args, show, show_json, warn
from shardkit.cli.help import Command
from shardkit.errors import UsageError
from shardkit.text import counted, format_size


@click.command("verify", cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True, metavar="DATASET")
@click.option("--quick", is_flag=True, help="Check only names, sizes and indexes, not the images.")
@click.option(
    "--runner", metavar="NAME", help="Read on Beam, as with DataflowRunner. Beam's flags go last."
)
@JSON
@cloud_options
def command(arguments: tuple[str, ...], quick: bool, json: bool, **given: Any) -> None:
    """Check that no file of a dataset is missing or damaged.

    It reads every byte and writes nothing. The exit status is 1 if it finds damage, which
    `shardkit repair` can mend.
    """
    paths, beam_args = paths_and_beam_args(command, arguments, given["runner"])
    if len(paths) != 1:
        raise UsageError("Give one DATASET, before any flags for Beam. See --help.")
    result = shardkit.verify(paths[0], quick=quick, beam_args=beam_args, progress=True, **given)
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
