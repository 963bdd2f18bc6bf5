"""shardkit repair"""

from __future__ import annotations

import click

import shardkit
from shardkit.cli.common import DEST, JSON, cloud_options, show, show_json, warn
from shardkit.cli.help import Command
from shardkit.text import counted


@click.command("repair", cls=Command)
@DEST
@click.option(
    "--source", metavar="FOLDER", help="Where the packed files are now, if they have moved."
)
@click.option("--quick", is_flag=True, help="Check only names, sizes and indexes, not the images.")
@JSON
@cloud_options
def command(
    dest: str,
    source: str | None,
    quick: bool,
    json: bool,
    anonymous: bool,
    billing_project: str | None,
) -> None:
    """Rebuild a dataset's missing or damaged files.

    Damaged images are read again from the files that were packed. The exit status is 1 if damage
    remains.
    """
    result = shardkit.repair(
        dest,
        source=source,
        quick=quick,
        anonymous=anonymous,
        billing_project=billing_project,
        progress=True,
    )
    for warning in result.warnings:
        warn(f"Warning: {warning}")
    if json:
        show_json(result)
    elif result.ok and not result.repaired:
        show("Nothing to repair.")
    else:
        for name in result.repaired:
            show(f"Rebuilt {name}")
        for problem in result.problems:
            show(problem.message)
        left = "no damage left" if result.ok else f"{counted(len(result.problems), 'problem')} left"
        show(f"{counted(len(result.repaired), 'file')} rebuilt, {left}.")
    raise SystemExit(0 if result.ok else 1)
