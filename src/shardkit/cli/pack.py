"""shardkit pack"""

from __future__ import annotations

from typing import Any

import click

import shardkit
from shardkit.cli.common import JSON, cloud_options, grouped, paths_and_beam_args, show_json
from shardkit.cli.help import Command, GroupedOption
from shardkit.cli.summaries import show_summary, show_warnings
from shardkit.errors import UsageError

COMMON = "Common options"
SHARDS, IMAGES, LABELS = "Shards", "Images", "Labels"
SPLITS, LISTS, RUN = "Splits", "List files", "Running"
DATASETS = "Datasets as the source"
ANNOTATIONS = "Boxes and masks"
CONTAINERS = "Archives, Parquet and TFRecords"


@click.command("pack", cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True, metavar="SOURCE... DEST")
@grouped(COMMON, "--dry-run", None, "Show how SOURCE would be read, and write nothing.")
@grouped(COMMON, "--split", "SHARES", "Hold some images out, as in train=0.9,val=0.1.")
@grouped(COMMON, "--image-root", "FOLDER", "The folder that the images' paths start from.")
@grouped(COMMON, "--label-column", "NAME", "A list's column of labels; a..z for columns of 0/1.")
@grouped(COMMON, "--resize", "PIXELS", "Shrink images so that their shorter side is this long.")
@grouped(COMMON, "--append", None, "Add the new images to an existing dataset.")
@grouped(LABELS, "--labels", "WHICH", "The folder that is the class: top, parent, path, none.")
@grouped(LABELS, "--label-pattern", "REGEX", "Take its first (group) as the class.")
@grouped(LABELS, "--classes", "FILE", "Fix the classes and their order, a name a line.")
@grouped(LABELS, "--sort-classes", None, "Sort numbers as ImageFolder does: 0, 1, 10, 2.")
@grouped(LABELS, "--multi-label", None, "Let an image have several labels, or none.")
@grouped(LABELS, "--first-label", "1", "Count labels from 1, with a class `background` at 0.")
@grouped(SPLITS, "--stratify", None, "Apply the shares of --split to each class.")
@grouped(SPLITS, "--split-name", "NAME", "Put all images in this split.")
@grouped(SPLITS, "--split-map", "A=NAME,...", "Give each folder, list or value a split.")
@grouped(SPLITS, "--group-column", "NAME", "Keep rows with the same value here in one split.")
@grouped(SPLITS, "--group-pattern", "REGEX", "The same, for paths with the same first (group).")
@grouped(IMAGES, "--max-skipped", "N", "Bad images to allow in a split (default 1% or 100).")
@grouped(IMAGES, "--exclude", "FILE", "Leave out the images that this names, one a line.")
@grouped(IMAGES, "--extensions", "A,B", "Take these kinds of file too, as in avif,heic,ppm.")
@grouped(IMAGES, "--check", "HOW", "decode (default), or header: faster, less safe.")
@grouped(IMAGES, "--salvage", None, "Re-encode flawed images that still decode whole.")
@grouped(IMAGES, "--quality", "N", "JPEG quality of re-encoded images (default 95).")
@grouped(IMAGES, "--orientation", "HOW", "Turn photos upright by EXIF (default), or keep them.")
@grouped(IMAGES, "--max-image-bytes", "SIZE", "Skip larger files (default 500MB).")
@grouped(IMAGES, "--max-image-pixels", "N", "Skip larger pictures (default 500000000).")
@grouped(SHARDS, "--shard-size", "SIZE", "Aim for shards of this size (default 128MB).")
@grouped(SHARDS, "--num-shards", "N", "Write this many instead: 64, or train=1024,val=128.")
@grouped(SHARDS, "--multiple-of", "N", "Round the number of shards to a multiple of this.")
@grouped(SHARDS, "--seed", "N", "Choose another shuffle of the images (default 0).")
@grouped(LISTS, "--path-column", "NAME", "The column of paths or ids.")
@grouped(LISTS, "--split-column", "NAME", "The column of splits.")
@grouped(LISTS, "--meta-columns", "A,B", "The other columns to store (default: all), or none.")
@grouped(LISTS, "--list-columns", "A,B", "Where an image has several rows, store these as lists.")
@grouped(LISTS, "--columns", "A,B", "Name the columns of a list that has no header.")
@grouped(LISTS, "--loose-paths", None, "Find files despite other letter case, zeros or folders.")
@grouped(LISTS, "--encoding", "NAME", "The list's text encoding (default UTF-8).")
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
@grouped(DATASETS, "--update", "FILE", "Change labels and meta, from a list such as key,label.")
@grouped(DATASETS, "--keep-classes", "A,B", "Take only these classes.")
@grouped(DATASETS, "--renumber", None, "Number the kept classes from 0, in that order.")
@grouped(DATASETS, "--share", "SHARE", "Take this part of each class, as in 10%.")
@grouped(DATASETS, "--key-prefixes", "A,B", "When merging, start keys with A/ and B/.")
@grouped(RUN, "--restart", None, "Discard an interrupted pack instead of resuming it.")
@grouped(RUN, "--keep-stored", None, "Let --append pass over files that changed since packing.")
@grouped(RUN, "--workers", "N", "How many processes to use (default: one a core).")
@grouped(RUN, "--runner", "NAME", "Run on Beam, as in DataflowRunner. Beam's flags go last.")
@grouped(RUN, "--no-wait", None, "Submit the job to Dataflow, and do not wait for it.")
@JSON
@cloud_options
def command(arguments: tuple[str, ...], no_wait: bool, json: bool, **given: Any) -> None:
    """Pack images into shards.

    SOURCE is a folder with a subfolder for each class, a quoted glob, a list of images (CSV,
    TSV, JSON, Parquet, text), an archive or another dataset. DEST is the folder for the
    shards. Either can be gs://bucket/prefix. To resume an interrupted pack, run the same
    command again.

    \b
    Examples:
      shardkit pack photos shards
      shardkit pack photos shards --split train=0.9,val=0.1 --resize 256
      shardkit pack train.csv shards --image-root images --dry-run
      shardkit pack photos shards --append
      shardkit pack gs://b/photos gs://b/shards \\
        --runner DataflowRunner --project P --region R
    """
    paths, beam_args = paths_and_beam_args(command, arguments, given["runner"])
    if len(paths) < 2:
        order = " Beam's flags go after them." * bool(beam_args)
        raise UsageError(f"Give SOURCE and DEST, as in `shardkit pack photos shards`.{order}")
    options = {name: value for name, value in given.items() if value not in (None, False, ())}
    summary = shardkit.pack(
        paths[:-1], paths[-1], beam_args=beam_args, wait=not no_wait, progress=True, **options
    )
    show_warnings(summary)
    (show_json if json else show_summary)(summary)
