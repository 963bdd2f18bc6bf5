"""Shuffled batches of JPEG bytes in TensorFlow, beside hand-tuned interleaves and release 1.0.0.

python -m benchmarks.tf_reading [--rounds 3] [--sets photos thumbs] [--skip 1.0.0]

Each entrant has a process of its own, and reads whole epochs from a warm page cache.
"""

from __future__ import annotations

from functools import partial
from statistics import median

from benchmarks import arguments, measure, sets, tables
from benchmarks.decode import _released
from benchmarks.residents import Residents

WINDOW_BYTES = 128_000_000  # what shardkit shuffles at once by default
TITLES = {
    "shardkit": "`to_tf_dataset`",
    "1.0.0": "`to_tf_dataset` of 1.0.0",
    "hand": "the best of four interleaves",
}


def race(name: str, entrants: list[str], rounds: int, scripts: Residents) -> None:
    dest, (records, size) = sets.packed(name), sets.extent(name)
    measure.warm(dest)
    calls = {
        "shardkit": lambda: ("ours", dest),
        "1.0.0": lambda: ("released", dest, _released()),
        "hand": lambda: ("by_hand", dest, WINDOW_BYTES * records // size),
    }

    def run(entrant: str) -> measure.Run:
        function, *given = calls[entrant]()
        return scripts.call(f"peers.tf_bytes.{function}", *given)

    runs = measure.alternate(name, {entrant: partial(run, entrant) for entrant in entrants}, rounds)
    tables.heading(f"Bytes of {name}", "", "records a second (range)", "CPU µs a record")
    for entrant, own in runs.items():
        rates, cpu = ([one.result[figure] for one in own] for figure in ("rate", "cpu"))
        rate = f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        tables.row(TITLES[entrant], rate, f"{median(cpu) * 1e6:.1f}")


def main() -> None:
    given = arguments.parser(__doc__, TITLES).parse_args()
    with Residents() as scripts:
        for name in given.sets:
            race(name, arguments.chosen(given), given.rounds, scripts)
    measure.finish()


if __name__ == "__main__":
    main()
