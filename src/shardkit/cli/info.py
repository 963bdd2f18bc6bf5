"""shardkit info"""

from __future__ import annotations

from collections import Counter

import click

import shardkit
from shardkit.cli.common import DEST, JSON, cloud_options, show, show_json, show_table
from shardkit.cli.help import Command
from shardkit.text import commonest, counted, format_size, some


@click.command("info", cls=Command)
@DEST
@JSON
@cloud_options
def command(dest: str, json: bool, anonymous: bool, billing_project: str | None) -> None:
    """Show a dataset's splits and classes, and what was left out."""
    facts = shardkit.info(dest, anonymous=anonymous, billing_project=billing_project)
    if json:
        return show_json(facts)
    commits = facts["commits"]
    show(f"{facts['path']}, version {facts['version']}")
    rows = []
    for name, split in facts["splits"].items():
        spread = max(c["splits"][name]["byte_spread"] for c in commits if name in c["splits"])
        counts = [f"{split['records']:,}", f"{split['shards']:,}"]
        rows.append([name, *counts, format_size(split["bytes"]), f"{spread:.3%}"])
    spread_title = "size spread" + " (worst commit)" * (len(commits) > 1)
    show_table(["split", "records", "shards", "size", spread_title], rows)
    classes = facts["classes"]
    show(
        f"{counted(len(classes), 'class', 'classes')}: {some(classes, 8)}"
        if classes
        else "No labels"
    )
    if facts["meta"]:
        show("Meta: " + ", ".join(f"{name} ({kind})" for name, kind in facts["meta"].items()))
    if converted := sum((Counter(commit["converted"]) for commit in commits), Counter[str]()):
        show(f"Converted: {commonest(converted)}")
    if facts["left_out"]:
        show(f"Left out, and named in skipped.jsonl: {commonest(facts['left_out'], 20)}")
    if ignored := commits[-1]["ignored"]:
        show(f"Other files that the last commit ignored: {commonest(ignored)}")
    if any(commit["options"].get("check") == "header" for commit in commits):
        show("Packed with --check header: records were not decoded.")
    for advice in facts["advice"]:
        show(advice)
    return None
