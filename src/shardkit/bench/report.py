"""results.json, report.md and report.html."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardkit.bench import tables
from shardkit.bench.cases import BATCH_SIZE
from shardkit.bench.findings import WORTH_RESIZING, headline, row_name
from shardkit.bench.results import FORMAT, Benchmark, Comparison
from shardkit.errors import StorageError, UsageError
from shardkit.pages import render
from shardkit.pages.numbers import duration, ratio
from shardkit.storage import Access, canonical, is_remote
from shardkit.text import counted, printable
from shardkit.upkeep.outputs import write_output

TITLE = "Raw files against shards"

_MARKS = {"results.json": FORMAT, "report.md": TITLE, "report.html": TITLE}
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$@!#]|:(?=//)|(?<=www)\.")


def claim_folder(out: str | os.PathLike[str], read_only: Sequence[str]) -> Path:
    """Make the report's folder before the run, so that a mistake costs no waiting."""
    if is_remote(location := canonical(out)):
        raise UsageError(f"--out must be a local folder, not {location}.")
    folder = Path(os.path.realpath(location))
    for root in read_only:
        if not is_remote(root) and folder.is_relative_to(os.path.realpath(root)):
            raise UsageError(
                f"--out {location} is inside {root}, which is only read. Name another."
            )
    with _writing(folder):
        for name, mark in _MARKS.items():
            if (folder / name).exists():
                with open(folder / name, "rb") as file:
                    if mark.encode() not in file.read(1000):
                        raise UsageError(
                            f"{folder / name} is not from `shardkit bench`. Name another --out."
                        )
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"--out {location} cannot be written to. Name another.")
    return folder


def write_report(result: Benchmark, folder: Path) -> None:
    """Each file is written whole or not at all."""
    texts = {
        "results.json": json.dumps(asdict(result)) + "\n",
        "report.md": _markdown(result),
        "report.html": _html(result),
    }
    for name, text in texts.items():
        write_output(str(folder / name), [text.encode()], Access())


def markdown_table(table: tables.Table) -> str:
    rule = ["---" if number < table.left else "---:" for number in range(len(table.header))]
    rows = [map(_text, table.header), rule, *(map(_text, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write the report to {folder}: {error.strerror}. Name another --out."
        ) from error


def _html(result: Benchmark) -> str:
    return render(
        "bench.html",
        title=TITLE,
        result=result,
        bars=_bars(result),
        tables=tables.of_report(result),
        remarks=tables.remarks(result),
        sweeps=[(row_name(race.case), _sweep(race)) for race in tables.in_order(result)],
        method=_method(result),
        facts=_facts(result),
    )


def _bars(result: Benchmark) -> list[dict[str, Any]]:
    """The opening picture: a group of bars for each training race, all on one scale."""
    groups = []
    for race in headline(result.comparisons):
        doubt = f" ({race.winner})" if race.winner in ("even", "inconclusive") else ""
        bars = [
            ("raw", f"Today: {race.raw.pipeline} on raw files", race.raw.images_per_second, ""),
            ("shards", "With shards", race.shards.images_per_second, ratio(race.speedup) + doubt),
        ]
        groups.append({"name": row_name(race.case), "bars": bars})
    if (resizing := result.resizing) and resizing.speedup >= WORTH_RESIZING:
        name = f"With shards resized to {resizing.shorter_side} pixels"
        gain = f"{ratio(resizing.speedup)} the unresized"
        bar = "resized", name, resizing.images_per_second, gain
        groups.append({"name": "One step further", "bars": [bar]})
    return groups


def _sweep(race: Comparison) -> str:
    from shardkit.pages import charts  # matplotlib takes half a second to load

    trials = sorted(race.sweep, key=lambda trial: trial.side == "raw")
    return charts.bars(
        [t.pipeline + f" ({t.concurrency})" * bool(t.concurrency) for t in trials],
        [trial.rate for trial in trials],
        title=f"{row_name(race.case)}: the settings tried",
        x_label="images a second",
    )


def _markdown(result: Benchmark) -> str:
    blocks = [f"# {TITLE}", f"**{_text(result.verdict)}**"]
    blocks += [_bullets([*tables.remarks(result), *result.next_steps])]
    for table in tables.of_report(result):
        blocks += [f"## {table.title}", _text(table.note), markdown_table(table)]
    blocks += ["## How it was measured", _bullets(_method(result))]
    blocks += ["## This run", _bullets([f"{name}: {value}" for name, value in _facts(result)])]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def _method(result: Benchmark) -> list[str]:
    return [
        tables.sampled(result),
        "Both sides read the images in random order, as training does. In a training race, both "
        f"give batches of {BATCH_SIZE} images, each cropped and mirrored at random and scaled to "
        f"{result.settings.image_size} pixels square, at 8 bits a colour.",
        "shardkit checks every image for damage as it reads. Nothing checks raw files.",
        '"Same decoder" gives raw files shardkit\'s own decoder and threads, so only the storage '
        "differs. The rest of a training race's gain is put down to decoding.",
        "Raw files get the fastest settings that were found for them, and shards get the defaults. "
        f"The two then take turns, at least {counted(result.settings.repeats, 'time')} each.",
        "Every timed trial must deliver each of its images exactly once, or the run stops.",
        "An operating system keeps recently read files in memory. On a local disk, each trial's "
        'files are first removed from there: that is a "cold cache". It still remembers where '
        "files lie, which favours raw files, and a disk or a server may have a cache of its own.",
        "Listing files, loading indexes and starting workers are not timed. The wait for the first "
        "batch is, and that counts most against shards, which first read many images to shuffle.",
        "The --resize row packs a few images, made smaller, into a temporary folder, and loads "
        "them from there.",
    ]


def _facts(result: Benchmark) -> list[tuple[str, str]]:
    return [
        ("dataset", result.scope.dataset),
        ("raw files", result.scope.source),
        ("started", f"{result.started}, for {duration(result.seconds)}"),
        *result.machine.items(),
        ("versions", ", ".join(f"{name} {version}" for name, version in result.versions.items())),
    ]
