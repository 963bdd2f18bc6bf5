"""Run every benchmark with its defaults, each in its own process. Tables go to stdout.

python -m benchmarks [--rounds 3] [--only pack read] [--skip scale]

Make the sets first: python -m benchmarks.sets PHOTOS_FOLDER
"""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
from argparse import Namespace

from benchmarks import arguments, measure, sets

MODULES = (
    *("pack", "read", "tf_reading", "scale", "harness", "loader", "decode", "views"),
    *("upkeep", "archives", "coco", "cloud", "stalls", "gpu"),
)


def _invocations(module: str, given: Namespace) -> list[list[str]]:
    if module in ("pack", "read", "tf_reading", "scale"):
        return [["--rounds", str(given.rounds), "--sets", *given.sets]]
    if module in ("decode", "archives", "coco", "stalls"):
        return [["--rounds", str(given.rounds)]]
    if module == "loader":
        return [[str(sets.packed(name))] for name in given.sets]
    return [[str(sets.packed("photos"))]] if module == "gpu" else [[]]


def main() -> None:
    given = arguments.parser(__doc__, MODULES).parse_args()
    for module in arguments.chosen(given):
        if module == "gpu" and not shutil.which("nvidia-smi"):
            measure.note("Leaving out gpu: this machine has no NVIDIA driver.")
            continue
        for words in _invocations(module, given):
            print(f"\n## {shlex.join([module, *words])}\n", flush=True)
            if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *words]).returncode:
                measure.failures.append(module)
    measure.finish()


if __name__ == "__main__":
    main()
