"""shardkit audit"""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

import click

import shardkit
from shardkit.cli.common import DEST, JSON, cloud_options, show, show_json
from shardkit.cli.help import Command
from shardkit.text import counted, some

if TYPE_CHECKING:
    from shardkit.upkeep.audit import Audit, Member

_EXAMPLES = 3


@click.command("audit", cls=Command)
@DEST
@click.option(
    "--write-exclude", metavar="FILE", help="List the records to drop, for pack --exclude."
)
@JSON
@cloud_options
def command(
    dest: str, write_exclude: str | None, json: bool, anonymous: bool, billing_project: str | None
) -> None:
    """Find duplicates, conflicting labels and leaks between splits.

    A leak is an image or a group that is in two splits. The exit status is 1 if there is one.

    \b
    Examples:
      shardkit audit shards --write-exclude drop.jsonl
      shardkit pack shards clean --exclude drop.jsonl
    """
    result = shardkit.audit(
        dest,
        write_exclude=write_exclude,
        anonymous=anonymous,
        billing_project=billing_project,
        progress=True,
    )
    if json:
        show_json(result)
    else:
        _show_findings(result)
        to_drop = counted(result.to_drop, "record")
        if write_exclude:
            again = shlex.join(["shardkit", "pack", dest, "NEW", "--exclude", write_exclude])
            show(f"Listed {to_drop} to drop. To leave them out: {again}")
        elif result.to_drop:
            show(f"--write-exclude FILE lists the {to_drop} to drop.")
    raise SystemExit(0 if result.ok else 1)


def _show_findings(result: Audit) -> None:
    show(f"{result.path}: {counted(result.records, 'record')}")
    for title, finding in (
        ("Images in two splits", result.leaks),
        ("Groups in two splits", result.group_leaks),
        ("Images under two labels", result.conflicts),
        ("Images repeated within a split", result.duplicates),
    ):
        extent = f"{finding.count:,}, in {counted(finding.records, 'record')}"
        show(f"{title}: {extent if finding.count else 'none'}")
        for members in finding.examples[:_EXAMPLES]:
            group = f"{members[0].group}: " * (finding is result.group_leaks)
            show(f"  {group}{some(map(_described, members))}")
    small = some((f"{name} ({count})" for name, count in result.small_classes.items()), 8)
    show(f"Very small classes: {small or 'none'}")


def _described(member: Member) -> str:
    return f"{member.key} ({', '.join(filter(None, (member.split, member.class_name)))})"
