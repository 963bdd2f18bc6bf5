"""shardkit report"""

from __future__ import annotations

import click

import shardkit
from shardkit.cli.common import DEST, JSON, cloud_options, show, show_json
from shardkit.cli.help import Command


@click.command("report", cls=Command)
@DEST
@click.option("--out", default="report.html", metavar="FILE", help="The page to write.")
@JSON
@cloud_options
def command(dest: str, out: str, json: bool, anonymous: bool, billing_project: str | None) -> None:
    """Write an HTML page that shows what is in a dataset.

    It has sample images, class counts, image and shard sizes, and the findings of `shardkit audit`.
    """
    path = shardkit.report(
        dest, out, anonymous=anonymous, billing_project=billing_project, progress=True
    )
    if json:
        show_json({"out": path})
    else:
        show(f"Wrote {path}")
