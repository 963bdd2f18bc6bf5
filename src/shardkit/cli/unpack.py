"""shardkit unpack"""

from __future__ import annotations

import shlex

import click

import shardkit
from shardkit.cli.common import DEST, JSON, argument, cloud_options, show, show_json, warn
from shardkit.cli.help import Command
from shardkit.options import flag
from shardkit.text import counted, some


@click.command("unpack", cls=Command)
@DEST
@argument("folder", help="Where to write the files.")
@click.option(
    "--key", multiple=True, metavar="KEY", help="Only the image with this path. Repeat it for more."
)
@click.option("--split", metavar="NAME", help="Only this split.")
@click.option(
    "--list",
    "list_file",
    metavar="FILE.jsonl",
    help="Write each image's label, split and meta here.",
)
@JSON
@cloud_options
def command(
    dest: str,
    folder: str,
    key: tuple[str, ...],
    split: str | None,
    list_file: str | None,
    json: bool,
    anonymous: bool,
    billing_project: str | None,
) -> None:
    """Write a dataset's images back as files.

    No existing file is replaced.

    \b
    Examples:
      shardkit unpack shards files --list files.jsonl
      shardkit unpack shards files --key cat/7.jpg
    """
    result = shardkit.unpack(
        dest,
        folder,
        keys=key or None,
        split=split,
        list_file=list_file,
        anonymous=anonymous,
        billing_project=billing_project,
        progress=True,
    )
    if json:
        show_json(result)
    else:
        present = f"; {result.present:,} there already" * bool(result.present)
        show(f"Wrote {counted(result.written, 'file')} to {result.folder}{present}.")
        if result.folders:
            images, *attached = result.folders
            show(f"The images are in {images}, and their attachments in {some(attached, 9)}.")
        if result.by_split:
            show("A key is in two splits, so each split has a folder.")
        if result.renamed:
            show(
                f"Renamed {counted(result.renamed, 'file')}: a converted image gets .jpg added, "
                "and a key that is no safe path is escaped."
            )
        if result.list_file and result.pack_options:
            words = ["shardkit", "pack", result.list_file, "NEW"]
            for name, value in result.pack_options.items():
                words += [flag(name)] if value is True else [flag(name), value]
            show(f"To pack them again: {shlex.join(words)}")
    if not result.ok:
        warn(
            f"Error: {counted(result.blocked, 'record')} not written, because another file or a "
            f"link is in the way, or the name is not allowed there: {some(result.blocked_names)}. "
            "Unpack into an empty folder, with --key if two records have one name."
        )
    raise SystemExit(0 if result.ok else 1)
