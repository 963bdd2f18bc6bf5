"""`shardkit demo`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from pathlib import Path

import click

import shardkit
from shardkit.cli.bench import show_result
from shardkit.cli.common import JSON, argument, show, show_json, warn
from shardkit.cli.help import Command
from shardkit.errors import DamagedDataset, StorageError, UsageError

IMAGES = 8000
SECONDS = 6.0

_MARK = ".shardkit-demo"


@click.command("demo", cls=Command)
@argument(
    "folder",
    default="shardkit-demo",
    help="A new or empty local folder to work in (default shardkit-demo).",
)
@JSON
def command(folder: str, json: bool) -> None:
    """Make sample JPEGs, pack them with Beam, verify the shards and time them."""
    from shardkit.format.layout import MANIFEST
    from shardkit.storage import canonical, is_remote

    if is_remote(location := canonical(folder)):
        raise UsageError(f"The demo needs a local folder, not {location}.")
    root = Path(location)
    images, dest, out = root / "images", root / "shards", root / "report"
    try:
        _claim(root)
        warn(f"1/4 Drawing {IMAGES:,} sample JPEGs in {images}")
        _draw(images)
    except OSError as error:
        raise StorageError(
            f"Cannot write to {root}: {error.strerror}. Name another folder."
        ) from error

    warn(f"2/4 Packing them with Beam into {dest}")
    again = (dest / MANIFEST).exists()
    summary = shardkit.pack(
        images, dest, num_shards=8, append=again, runner="DirectRunner", progress=True
    )
    warn("3/4 Verifying every checksum")
    verification = shardkit.verify(dest)
    if not verification.ok:
        raise DamagedDataset(f"{dest} is damaged. Run `shardkit repair {shlex.quote(str(dest))}`.")
    warn("4/4 Reading raw files against shards")
    result = shardkit.benchmark(
        dest, source=images, out=out, seconds=SECONDS, readers=["python"], progress=True
    )
    if json:
        show_json(
            {"pack": asdict(summary), "verify": asdict(verification), "bench": asdict(result)}
        )
    else:
        show()
        show_result(result, str(out), brief=True)
        show("On your own images: shardkit pack SOURCE DEST, then shardkit bench DEST")


def _claim(root: Path) -> None:
    if not (root / _MARK).exists() and root.exists() and (root.is_file() or any(root.iterdir())):
        raise UsageError(f"{root} holds something other than a demo. Name a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARK).touch()


def _draw(images: Path) -> None:
    """Add the pictures that are missing, each whole or not at all."""
    from shardkit.bench.pictures import pictures

    pending = images.parent / f"{_MARK}.pending"
    for name, data in pictures(IMAGES):
        if not (path := images / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            pending.write_bytes(data)
            pending.rename(path)
