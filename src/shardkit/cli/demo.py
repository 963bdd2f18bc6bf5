"""`shardkit demo`."""

from __future__ import annotations

import io
import random
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import click

import shardkit
from shardkit.cli.bench import show_result
from shardkit.cli.common import JSON, argument, show, show_json, warn
from shardkit.cli.help import Command
from shardkit.errors import DamagedDataset, StorageError, UsageError

IMAGES = 8000
SECONDS = 8.0

_MARK = ".shardkit-demo"
_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}
_LONGEST_SIDE = 256


@click.command("demo", cls=Command)
@argument(
    "folder",
    default="shardkit-demo",
    help="A new or empty local folder to work in (default shardkit-demo).",
)
@JSON
def command(folder: str, json: bool) -> None:
    """Try shardkit on sample images.

    It draws 8,000 JPEGs, packs them with Beam, verifies the shards and times them.
    """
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
    warn("4/4 Racing raw files against shards")
    result = shardkit.benchmark(
        dest, source=images, out=out, seconds=SECONDS, readers=["python"], progress=True
    )
    if json:
        show_json(
            {"pack": asdict(summary), "verify": asdict(verification), "bench": asdict(result)}
        )
    else:
        show()
        show_result(result, str(out))
        show("On your own images: shardkit pack SOURCE DEST, then shardkit bench DEST")


def _claim(root: Path) -> None:
    if not (root / _MARK).exists() and root.exists() and (root.is_file() or any(root.iterdir())):
        raise UsageError(f"{root} holds something other than a demo. Name a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARK).touch()


def _draw(images: Path) -> None:
    """Add the pictures that are missing, each whole or not at all."""
    pending = images.parent / f"{_MARK}.pending"
    for name, data in _pictures(IMAGES):
        if not (path := images / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            pending.write_bytes(data)
            pending.rename(path)


def _pictures(count: int) -> Iterator[tuple[str, bytes]]:
    """Yield names and JPEGs of coloured shapes on a grainy ground, the same on every call."""
    from PIL import Image, ImageDraw

    chance, shapes = random.Random(0), list(_CORNERS)
    side = _LONGEST_SIDE
    grain = Image.frombytes("L", (side, side), chance.randbytes(side * side)).convert("RGB")
    for number in range(count):
        shape = shapes[number % len(shapes)]
        width, height = chance.randint(96, side), chance.randint(96, side)
        picture = Image.new("RGB", (width, height), _colour(chance, 150, 255))
        radius = chance.randint(20, min(width, height) // 2)
        centre = chance.randint(radius, width - radius), chance.randint(radius, height - radius)
        ImageDraw.Draw(picture).regular_polygon(
            (*centre, radius), _CORNERS[shape], chance.randrange(360), _colour(chance, 0, 140)
        )
        encoded = io.BytesIO()
        Image.blend(picture, grain.crop((0, 0, width, height)), 0.1).save(encoded, "JPEG")
        yield f"{shape}/{number:05d}.jpg", encoded.getvalue()


def _colour(chance: random.Random, low: int, high: int) -> tuple[int, int, int]:
    return chance.randint(low, high), chance.randint(low, high), chance.randint(low, high)
