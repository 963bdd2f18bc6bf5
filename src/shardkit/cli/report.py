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
    """Write one HTML page on the dataset: pictures, classes, shards and the audit."""
    path = shardkit.report(
        dest, out, anonymous=anonymous, billing_project=billing_project, progress=True
    )
    if json:
        show_json({"out": path})
    else:
        show(f"Wrote {path}")
