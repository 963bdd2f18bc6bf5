"""Runs the kernel on damaged JPEGs under AddressSanitizer and UBSan. Any finding ends the run.

python -m tests.pixels.sanitize [--rounds N] [MORE_JPEG_FILES]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from shardkit.loading.pixels import build
from tests.pixels.jpegs import KINDS
from tests.support import awkward

SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def write_originals(folder):
    jpegs = [data for _, data in awkward.samples() if data.startswith(b"\xff\xd8")]
    for make in KINDS.values():
        jpegs += [make((3, 5), 75), make((33, 17), 100), make((70, 90), 20), make((257, 9), 90)]
    for number, jpeg in enumerate(jpegs):
        (folder / f"{number:03d}.jpg").write_bytes(jpeg)
    return sorted(folder.glob("*.jpg"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20_000)
    parser.add_argument("files", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        program, driver = Path(scratch, "mutate"), Path(__file__).with_name("mutate.c")
        flags = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", *SANITIZERS, f"-I{build.SOURCES}"]
        build.compile_sources(program, [*flags, str(driver)])
        files = [*write_originals(Path(scratch)), *given.files]
        raise SystemExit(subprocess.run([program, str(given.rounds), *files]).returncode)


if __name__ == "__main__":
    main()
