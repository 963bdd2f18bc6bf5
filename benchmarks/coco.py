"""Plan a pack of COCO's size from synthetic annotations, beside Python's `json.load` of the file.

python -m benchmarks.coco [--rounds 3] [--scale 0.1] [--only plan resize json]

Planning reads no image, so the images are sparse files of a photo's size.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks import measure, tables
from shardkit.stages.begin import begin
from shardkit.stages.job import Job
from shardkit.stages.plan import plan
from shardkit.text import format_size

IMAGES, OBJECTS, CATEGORIES = 118_000, 860_000, 80
NAME = "instances_train2017.json"
ROWS = {
    "plan": "shardkit: read, check, list, and store the plan",
    "resize": "the same with `--resize 256`, which moves every point",
    "json": "`json.load` alone",
}

_SIZES = ((640, 480), (640, 427), (480, 640), (500, 375))
_CROWD_EVERY = 86  # as in COCO, about one object in a hundred is a crowd with a run-length mask
_SHAPES = 4999
_encode = json.JSONEncoder(separators=(",", ": ")).encode


@cache  # drawing 46 million coordinates would take longer than what is measured
def _shape(seed: int, width: int, height: int, crowd: bool) -> str:
    draw = random.Random(seed)
    if crowd:
        runs = [draw.randrange(1, 400) for _ in range(400)]
        return _encode({"counts": [*runs, width * height - sum(runs)], "size": [height, width]})
    sides = (width, height) * draw.randrange(6, 44)
    return _encode([[round(side * draw.random(), 2) for side in sides]])


def _object(number: int, image: dict[str, Any], draw: random.Random) -> str:
    size, crowd = (image["width"], image["height"]), number % _CROWD_EVERY == 0
    box = [round(side * draw.random() / 2, 2) for side in size * 2]
    fields = {"area": box[2] * box[3] * draw.random(), "iscrowd": int(crowd), "bbox": box}
    fields |= {"image_id": image["id"], "category_id": draw.randrange(CATEGORIES) + 1, "id": number}
    return f'{{"segmentation": {_shape(number % _SHAPES, *size, crowd)},{_encode(fields)[1:]}'


def make(folder: Path, scale: float) -> int:
    """Write the annotations and the images under `folder`. Return the number of images."""
    draw, images = random.Random(0), []
    (folder / "train2017").mkdir()
    for number in range(round(IMAGES * scale)):
        (width, height), name = draw.choice(_SIZES), f"{number:012d}.jpg"
        with open(folder / "train2017" / name, "wb") as file:
            file.truncate(draw.randrange(60_000, 260_000))
        image = {"license": number % 8, "file_name": name, "height": height, "width": width}
        image |= {f"{site}_url": f"http://{site}.example/2017/{name}" for site in ("coco", "own")}
        images.append(image | {"date_captured": "2013-11-14 11:18:45", "id": number})
    categories = [{"id": number + 1, "name": f"thing {number}"} for number in range(CATEGORIES)]
    with open(folder / NAME, "w") as text:
        text.write(json.dumps({"images": images, "categories": categories})[:-1])
        for number in range(round(OBJECTS * scale)):
            text.write("," if number else ',"annotations": [')
            text.write(_object(number, draw.choice(images), draw))
        text.write("]}")
    return len(images)


def planned(folder: str, dest: str, resize: int | None) -> dict[str, Any]:
    run = plan(begin(Job.of(f"{folder}/{NAME}", dest, {"resize": resize})), [])
    return {"classes": len(run.reading["counts"]["train"]), "stored": bool(run.plan)}


def loaded(folder: str) -> dict[str, Any]:
    started = time.perf_counter()
    document = json.loads(Path(folder, NAME).read_bytes())
    return {"seconds": time.perf_counter() - started, "images": len(document["images"])}


def _plan(folder: Path, resize: int | None) -> measure.Run:
    with measure.scratch() as dest:
        run = measure.call("coco", "planned", folder, dest, resize)
    measure.expect(
        "classes in a stored plan", run.result["classes"] * run.result["stored"], CATEGORIES
    )
    return run


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="a share of COCO's size")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    given = parser.parse_args()
    with measure.scratch() as folder:
        count = make(folder, given.scale)
        size = format_size((folder / NAME).stat().st_size)
        title = f"{count:,} images, {round(OBJECTS * given.scale):,} objects, {size} of JSON"
        contenders = {
            "plan": lambda: _plan(folder, None),
            "resize": lambda: _plan(folder, 256),
            "json": lambda: measure.call("coco", "loaded", folder),
        }
        runs = measure.alternate(
            title, {name: contenders[name] for name in given.only}, given.rounds
        )
    tables.heading(f"{title} (synthetic)", "what", *tables.COST)
    for name, its in runs.items():
        tables.row(ROWS[name], *tables.cost(its))
    if given.scale == 1:
        tables.heading("Targets", *tables.TARGET)
        for name in (name for name in runs if name != "json"):
            tables.at_most(f"{name}: time", measure.median(runs[name]), 60, " s")
            peak = max(run.memory.total for run in runs[name])
            tables.at_most(f"{name}: memory", peak / 1e9, 4, " GB")
    measure.finish()


if __name__ == "__main__":
    main()
