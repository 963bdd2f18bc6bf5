"""shardkit pack"""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any

import click

import shardkit
from shardkit.cli.common import JSON, cloud_options, grouped, show_json
from shardkit.cli.help import Command, GroupedOption
from shardkit.cli.summaries import show_summary, show_warnings
from shardkit.errors import UsageError

SHARDS, IMAGES, LABELS = "Shards", "Images", "Labels"
SPLITS, LISTS, RUN = "Splits", "List files", "Running"
DATASETS = "Datasets as the source"
ANNOTATIONS = "Boxes and masks"
CONTAINERS = "Archives, Parquet and TFRecords"


@click.command("pack", cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True, metavar="SOURCE... DEST")
@grouped(SHARDS, "--shard-size", "SIZE", "Target size (default 128MB).")
@grouped(SHARDS, "--num-shards", "N", "A count, or train=1024,val=128.")
@grouped(SHARDS, "--multiple-of", "N", "Round counts to suit N readers.")
@grouped(SHARDS, "--seed", "N", "Seed of the shuffle (default 0).")
@grouped(IMAGES, "--check", "HOW", "decode (default), or the faster header.")
@grouped(IMAGES, "--max-skipped", "N", "A count or 2%, per split (default: 1% or 100).")
@grouped(IMAGES, "--resize", "PIXELS", "Shrink the shorter side to this.")
@grouped(IMAGES, "--quality", "N", "Of re-encoded images (default 95).")
@grouped(IMAGES, "--orientation", "HOW", "upright (default) or keep.")
@grouped(IMAGES, "--salvage", None, "Re-encode flawed images that still decode whole.")
@grouped(IMAGES, "--max-image-bytes", "SIZE", "Skip larger files.")
@grouped(IMAGES, "--max-image-pixels", "N", "Skip larger pictures.")
@grouped(IMAGES, "--extensions", "A,B", "Take these files too, as in avif,heic,ppm.")
@grouped(IMAGES, "--exclude", "FILE", "Keys to leave out, a line each.")
@grouped(IMAGES, "--image-root", "DIR", "What keys are relative to.")
@grouped(LABELS, "--labels", "WHICH", "Folders that name the class: top, parent, path or none.")
@grouped(LABELS, "--label-pattern", "REGEX", "Its first group, in the label column or the key.")
@grouped(LABELS, "--classes", "FILE", "Fix the class list, a name a line.")
@grouped(LABELS, "--sort-classes", None, "Number 0, 1, 10, 2 in that order, as ImageFolder does.")
@grouped(LABELS, "--multi-label", None, "An image can have several labels, or none.")
@grouped(LABELS, "--first-label", "1", "Put `background` at label 0.")
@grouped(SPLITS, "--split", "SHARES", "By key hash: train=0.9,val=0.1.")
@grouped(SPLITS, "--stratify", None, "Give --split the same shares in every class.")
@grouped(SPLITS, "--split-map", "A=NAME,...", "Splits by a column's values, lists or folders.")
@grouped(SPLITS, "--split-name", "NAME", "Put all images in this split.")
@grouped(SPLITS, "--group-pattern", "REGEX", "Keep images with the same first group in one split.")
@grouped(SPLITS, "--group-column", "NAME", "The same, by a list's column.")
@grouped(LISTS, "--path-column", "NAME", "The column of paths or ids.")
@grouped(LISTS, "--label-column", "NAME", "The column of labels, or a..z for 0/1 columns.")
@grouped(LISTS, "--split-column", "NAME", "The column of splits.")
@grouped(LISTS, "--meta-columns", "A,B", "Others to keep (default: all).")
@grouped(LISTS, "--list-columns", "A,B", "Keep the values of an image's rows as lists.")
@grouped(LISTS, "--columns", "A,B", "Name the columns of a list without a header.")
@grouped(LISTS, "--loose-paths", None, "Overlook letter case, zeros and leading folders.")
@grouped(LISTS, "--encoding", "NAME", "Of the text (default UTF-8).")
@grouped(CONTAINERS, "--archive-folders", None, "Take each archive as a folder of its name.")
@grouped(CONTAINERS, "--image-column", "NAME", "The column or feature with the images' bytes.")
@click.option(
    "--attach",
    cls=GroupedOption,
    heading=ANNOTATIONS,
    metavar="NAME=FOLDER",
    multiple=True,
    help="Store each image's side file, byte for byte.",
)
@grouped(ANNOTATIONS, "--attach-optional", None, "Pack images that have no side file too.")
@grouped(ANNOTATIONS, "--drawn-upright", None, "Annotations fit the images as EXIF turns them.")
@grouped(DATASETS, "--update", "FILE", "Change labels and meta, by key.")
@grouped(DATASETS, "--keep-classes", "A,B", "Take only these classes.")
@grouped(DATASETS, "--renumber", None, "Number those from 0, in that order.")
@grouped(DATASETS, "--share", "SHARE", "Take this part of each class, as in 10%.")
@grouped(DATASETS, "--key-prefixes", "A,B", "Put a name before the keys of each dataset.")
@grouped(RUN, "--append", None, "Add new images as a new commit.")
@grouped(RUN, "--keep-stored", None, "Append even though known keys have changed.")
@grouped(RUN, "--restart", None, "Discard unfinished work first.")
@grouped(RUN, "--dry-run", None, "Show the plan; write nothing.")
@grouped(RUN, "--workers", "N", "Processes (default: one a core).")
@grouped(RUN, "--runner", "NAME", "DirectRunner, DataflowRunner, ... Beam's flags go last.")
@grouped(RUN, "--no-wait", None, "Submit to Dataflow and return.")
@JSON
@cloud_options
def command(arguments: tuple[str, ...], no_wait: bool, json: bool, **given: Any) -> None:
    """Pack images into shards.

    SOURCE is a folder, gs://bucket/prefix, a quoted glob, list files (CSV, TSV, JSON,
    Parquet, text) or other datasets. DEST is a folder or gs://bucket/prefix. If a run is
    interrupted, the same command goes on.

    \b
    Examples:
      shardkit pack photos shards
      shardkit pack train.csv shards --image-root images --split train=0.9,val=0.1
      shardkit pack photos shards --append
      shardkit pack gs://b/photos gs://b/shards --runner DataflowRunner --project P --region R
    """
    paths, beam_args = _divide(list(arguments))
    if beam_args and given["runner"] is None:
        raise _unknown(beam_args[0], [name for p in command.params for name in p.opts])
    if len(paths) < 2:
        raise UsageError("Give SOURCE and DEST, before any flags for Beam. See --help.")
    options = {name: value for name, value in given.items() if value not in (None, False, ())}
    summary = shardkit.pack(
        paths[:-1], paths[-1], beam_args=beam_args, wait=not no_wait, progress=True, **options
    )
    show_warnings(summary)
    (show_json if json else show_summary)(summary)


def _divide(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the paths, and everything from the first flag that is not ours."""
    flags = (n for n, word in enumerate(arguments) if word.startswith("-"))
    first = next(flags, len(arguments))
    return arguments[:first], arguments[first:]


def _unknown(word: str, known: Sequence[str]) -> UsageError:
    name = word.partition("=")[0]
    close = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {close[0]}?" if close else "Beam's flags need --runner."
    return UsageError(f"There is no option {name}. {hint}")
