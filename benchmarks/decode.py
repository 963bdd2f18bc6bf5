"""Decoded batches of 224 pixels, beside the peers, from the photos in a warm page cache.

python -m benchmarks.decode [--rounds 3] [--only training evaluation gil] [--entrants shardkit dali]

Each entrant has its own process, uses every core, and is timed once its batches flow steadily.
All draw their boxes by one formula and give uint8. This environment needs TensorFlow and
torchvision; DALI and py-spy are installed on first use, and release 1.0.0 is taken from git.
"""

from __future__ import annotations

import argparse
import io
import json
import statistics
import subprocess
import sys
import tarfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import shardkit
from benchmarks import environments, measure, sets, tables
from benchmarks.measure import Run
from benchmarks.peers.common import SHARD_BYTES
from benchmarks.residents import Residents
from shardkit.loading.pixels import why_slow

RELEASE = "ff444d8"
_SAMPLES_A_SECOND = 500


def _packed() -> Path:
    return sets.packed("photos")


def _resized() -> Path:
    dest = sets.work() / "outputs/photos/resized"
    if not (dest / "manifest.json").exists():
        source = sets.source("photos")
        shardkit.pack(source, dest, resize=256, quality=90, shard_size=SHARD_BYTES, restart=True)
    return dest


def _released() -> Path:
    home = sets.work() / "peers" / RELEASE
    if not home.exists():
        command = ["git", "-C", str(Path(__file__).parents[1]), "archive", RELEASE, "src"]
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
            archive.extractall(home, filter="data")
    return home / "src"


class Entrant(NamedTuple):
    title: str
    script: str  # a module of benchmarks.peers, and its function
    images: Callable[[], Path] = _packed
    more: Callable[[], Sequence[object]] = tuple  # arguments
    environment: str | None = None


ENTRANTS = {
    "shardkit": Entrant("shardkit", "crop_ours.loader"),
    "resized": Entrant("shardkit, packed at 256", "crop_ours.loader", _resized),
    "1.0.0": Entrant("shardkit 1.0.0", "crop_ours.released", more=lambda: [_released()]),
    "tf": Entrant("tf.data, not antialiased", "crop_tf_data.crops", more=lambda: [False]),
    "dali": Entrant("DALI on the CPU", "crop_dali.crops", environment="dali"),
    "folder": Entrant("ImageFolder", "crop_image_folder.crops", partial(sets.source, "photos")),
    "to-tf": Entrant("`to_tf_dataset`", "crop_ours.tf_dataset"),
    "to-tf-fed": Entrant(
        "`to_tf_dataset(native=False)`", "crop_ours.tf_dataset", more=lambda: [False]
    ),
    "tf-antialiased": Entrant("tf.data, antialiased", "crop_tf_data.crops", more=lambda: [True]),
}

# For each job: who is to be how many times as fast as whom.
TARGETS = {
    "training": [
        ("shardkit", 1.8, "1.0.0"),
        ("shardkit", 1.2, "tf"),
        ("shardkit", 1.5, "dali"),
        ("shardkit", 1.8, "folder"),
        ("resized", 5, "folder"),
        ("to-tf", 1, "tf-antialiased"),
        ("to-tf-fed", 1, "tf"),
    ],
    "evaluation": [("shardkit", 1, peer) for peer in ("tf", "dali", "folder")],
}


def crops(
    job: str, names: Collection[str], rounds: int, seconds: float, scripts: Residents
) -> None:
    def run(entrant: Entrant) -> Run:
        measure.warm(entrant.images())
        given = job, seconds, entrant.images(), *entrant.more()
        return scripts.call(f"peers.{entrant.script}", *given, peer=entrant.environment)

    compared = {name for ours, _, peer in TARGETS[job] for name in (ours, peer)} & set(names)
    entered = {name: partial(run, ENTRANTS[name]) for name in ENTRANTS if name in compared}
    title = f"The {job} crop"
    runs = measure.alternate(title, entered, rounds)

    tables.heading(title, "", "images a second (range)", "CPU ms an image")
    for name, own in runs.items():
        rates = [one.result["rate"] for one in own]
        rate = f"{_median(own, 'rate'):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        tables.row(ENTRANTS[name].title, rate, f"{_median(own, 'cpu') * 1000:.2f}")
    _judge(job, runs)


def _judge(job: str, runs: Mapping[str, Sequence[Run]]) -> None:
    tables.heading(f"Targets for the {job} crop", *tables.TARGET)
    for ours, times, peer in TARGETS[job]:
        if ours in runs and peer in runs:
            ratio = _median(runs[ours], "rate") / _median(runs[peer], "rate")
            what = f"{ENTRANTS[ours].title} against {ENTRANTS[peer].title}"
            tables.at_least(what, ratio, times, "x")


def _median(runs: Sequence[Run], figure: str) -> float:
    return statistics.median(one.result[figure] for one in runs)


def gil() -> None:
    """py-spy looks at the loader from outside, and notes a stack whenever the GIL is held."""
    spy = environments.python("py-spy").with_name("py-spy")
    measure.warm(_packed())
    with measure.scratch() as folder:
        stacks, result = folder / "stacks", folder / "result.json"
        watch = f"record --gil --idle --nonblocking --format raw --rate {_SAMPLES_A_SECOND}".split()
        epoch = [result, "benchmarks.peers.crop_ours", "one_epoch", json.dumps([str(_packed())])]
        measure.run(
            [spy, *watch, "-o", stacks, "--", sys.executable, "-m", "benchmarks.call", *epoch]
        )
        lines, found = stacks.read_text().splitlines(), json.loads(result.read_text())
    places: Counter[str] = Counter()
    for stack, _, count in (line.rpartition(" ") for line in lines):
        if stack and "_find_and_load" not in stack:  # not Python's own start or end, or an import
            places[stack.split(";")[-1]] += int(count)
    samples = places.total()
    held = samples / _SAMPLES_A_SECOND
    columns = "CPU ms an image", "of them with the GIL", "share", "samples", "most in"
    tables.heading("The GIL during an epoch of training crops", *columns)
    each = (f"{seconds / found['images'] * 1000:.3f}" for seconds in (found["cpu"], held))
    most = ", ".join(f"{count} `{place}`" for place, count in places.most_common(3))
    tables.row(*each, f"{held / found['cpu']:.1%}", samples, most)


def main() -> None:
    parts = [*TARGETS, "gil"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    parser.add_argument("--seconds", type=float, default=2, help="timed in each run")
    given = parser.parse_args()
    if reason := why_slow():
        measure.note(reason)
    with Residents() as scripts:
        for job in (job for job in TARGETS if job in given.only):
            crops(job, given.entrants, given.rounds, given.seconds, scripts)
    if "gil" in given.only:
        with measure.reporting_failure("gil"):
            gil()
    measure.finish()


if __name__ == "__main__":
    main()
