"""Print what `docker build` needs to make an image that matches this Python environment.

    python pipelines/image.py build-args    the flags that choose Python, Beam and the codecs
    python pipelines/image.py tag           a tag that names the versions, which `pack` checks

Run it with the interpreter that will submit the jobs.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from shardkit.engines.beam.dataflow import image_tag, submitting_versions
from shardkit.engines.beam.wheel import codec_pins


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["build-args", "tag"])
    if parser.parse_args(arguments).what == "tag":
        print(image_tag())
        return
    versions = submitting_versions()
    # No value holds a space, since the shell splits this output into words.
    values = {
        "PYTHON": versions["Python"],
        "BEAM": versions["Beam"],
        "CODECS": ",".join(codec_pins()),
    }
    print(*(f"--build-arg {name}={value}" for name, value in values.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
