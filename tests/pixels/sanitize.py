"""Runs the kernel on damaged JPEGs under AddressSanitizer and UBSan. Any finding ends the run.

python -m tests.pixels.sanitize [--rounds N] [MORE_JPEG_FILES]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from shardkit.loading.pixels import build, compiled
from tests.pixels.jpegs import KINDS
from tests.support import awkward

SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
CHECKED = f"-O1 -g -Wall -Wextra -Werror {SANITIZERS}".split()


def write_originals(folder):
    jpegs = [data for _, data in awkward.samples() if data.startswith(b"\xff\xd8")]
    for make in KINDS.values():
        jpegs += [make((3, 5), 75), make((33, 17), 100), make((70, 90), 20), make((257, 9), 90)]
    for number, jpeg in enumerate(jpegs):
        (folder / f"{number:03d}.jpg").write_bytes(jpeg)
    return sorted(folder.glob("*.jpg"))


def run(program, rounds, files):
    ended = subprocess.run([program, str(rounds), *files], stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        raise SystemExit(f"{ended.stdout}The run ended with status {ended.returncode}.")
    return ended.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20_000)
    parser.add_argument("files", nargs="*")
    given = parser.parse_args()
    # The variants have vectors of different widths, and so read different amounts of padding.
    variants = build.VARIANTS if getattr(compiled.load(), "has_avx2", False) else {"plain": []}
    with tempfile.TemporaryDirectory() as scratch:
        program, driver = Path(scratch, "mutate"), Path(__file__).with_name("mutate.c")
        files, outputs = [*write_originals(Path(scratch)), *given.files], set()
        for variant, flags in variants.items():
            build.compile_sources(program, [*flags, *CHECKED, f"-I{build.SOURCES}", str(driver)])
            output = run(program, given.rounds, files)
            print(f"{variant}: {output}", end="")
            outputs.add(output)
    if len(outputs) > 1:
        raise SystemExit("The variants give different pixels.")


if __name__ == "__main__":
    main()
