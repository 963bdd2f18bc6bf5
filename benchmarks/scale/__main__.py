"""Scale and resource promises, each with its time and peak memory.

python -m benchmarks.scale [--rounds 3] [--only plan10 shards help] [--skip plan73]

Counts shrink with sets that were made with --scale. The parts that plan, and the audits,
run once whatever --rounds says. The files for classes and flat take 9 GB, and are kept. plan needs
100 bytes of disk for each of its --names.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

from benchmarks import arguments, measure
from benchmarks.scale import many_files, many_shards, one_pack, planning

PARTS = {
    "help": one_pack.start_up,
    "balance": one_pack.balance,
    "cores": one_pack.cores,
    "memory": one_pack.memory,
    "shards": many_shards.report,
    "shards100k": many_shards.simulated,
    "audit": many_shards.audit,
    "plan10": partial(planning.report, 10_000_000),
    "plan73": partial(planning.report, 73_000_000),
    "plan": partial(planning.report, None),
    "classes": partial(many_files.growth, flat=False),
    "lookup": many_files.lookup,
    "flat": partial(many_files.growth, flat=True),
}


def main() -> None:
    parser = arguments.parser(__doc__, PARTS)
    parser.add_argument(
        "--check", choices=["decode", "header"], default="decode", help="for classes and flat"
    )
    parser.add_argument("--names", type=int, default=250_000_000, help="for plan")
    parser.add_argument("--release", type=Path, help="a checkout to plan the same names beside")
    parser.add_argument("--again", action="store_true", help="then compare source and dataset")
    given = parser.parse_args()
    for part in arguments.chosen(given):
        with measure.reporting_failure(part):
            PARTS[part](given)
    measure.finish()


if __name__ == "__main__":
    main()
