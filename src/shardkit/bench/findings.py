"""From figures to sentences: the verdict, what qualifies it, and what to do next.

Every ratio in a sentence is also in a row of the table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import median

from shardkit.bench.cases import READERS, Case, Settings
from shardkit.bench.results import Comparison, Resizing, Scope, of_work
from shardkit.loading.pixels import why_slow
from shardkit.pages.numbers import percent, ratio
from shardkit.storage import memory_bytes
from shardkit.text import format_size

_SHORT_TRIAL_SECONDS = 0.05
_STILL_GAINING = 1.15
_MUCH_WAITING = 0.2
WORTH_RESIZING = 1.2


def row_name(case: Case) -> str:
    if case.work == "decode":
        return f"{READERS[case.reader]} training"
    return "Same decoder" if case.same_decoder else "Bytes only"


def cache_label(comparisons: Sequence[Comparison]) -> str:
    unconfirmed = any(c.cold_confirmed is False for c in comparisons)
    return comparisons[0].case.cache + " (unconfirmed)" * unconfirmed


def verdict(comparisons: Sequence[Comparison]) -> str:
    if not comparisons:
        return "Nothing was measured: none of the chosen readers could run."
    setting = {"cold": "From a cold cache", "remote": "From Cloud Storage"}.get(
        cache_label(comparisons), "From a cache that could not be confirmed cold"
    )
    return f"{setting}, {'; '.join(map(_outcome, headline(comparisons)))}."


def headline(comparisons: Sequence[Comparison]) -> Sequence[Comparison]:
    """Return the races to lead with: the frameworks', or else the nearest to those that ran."""
    training = of_work(comparisons, "decode")
    frameworks = [race for race in training if race.case.reader != "python"]
    return frameworks or training or of_work(comparisons, "bytes")


def _outcome(race: Comparison) -> str:
    fed = "a loop that does not decode" if not race.case.decode else READERS[race.case.reader]
    fed, usual = "a training loop" if fed == "Python" else fed, f"{race.raw.pipeline} on raw files"
    match race.winner:
        case "shards":
            return f"shards feed {fed} {ratio(race.speedup)} as fast as {usual}"
        case "raw":
            return f"shards lose: they feed {fed} only {ratio(race.speedup)} as fast as {usual}"
        case "even":
            return f"shards feed {fed} no faster than {usual}"
    return f"the race to feed {fed} is inconclusive ({ratio(race.speedup)} against {usual})"


def notes(comparisons: Sequence[Comparison], scope: Scope, load: float) -> Iterator[str]:
    """Yield what a reader must know before quoting the verdict."""
    if not comparisons:
        return
    if scope.packed_from:
        yield (
            f"The dataset was packed from {scope.packed_from}, so it has no raw files. Shards were "
            f"compared with {scope.sampled_images:,} of its images, unpacked into a temporary "
            "folder, and not with reading that source."
        )
    if slow := why_slow():
        yield slow
    if any(comparison.cold_confirmed is False for comparison in comparisons):
        yield (
            "The files could not be seen to leave the page cache, as on tmpfs, FUSE or macOS. "
            "Treat the figures as warm."
        )
    if load > 1:
        yield "The machine was busy with other work. Run again when it is idle."
    if not scope.same_storage:
        yield "The raw files and the shards are on different storage, which the gains include."
    if scope.converted_images:
        yield (
            f"Packing converted or resized {percent(scope.converted_images / scope.sampled_images)}"
            " of the sampled images, which the gains include."
        )
    for race in of_work(comparisons, "same decoder"):
        if race.winner == "shards" and race.case.cache == "cold" and _fits_in_memory(scope):
            yield "The split fits in memory, so storage may matter only in the first epoch."
    if names := _rows_where(comparisons, _is_still_gaining):
        yield f"Raw files were still gaining at the highest --concurrency tried: {names}."
    if names := _rows_where(comparisons, _is_mostly_starting):
        yield f"Start-up weighs on these short trials, and understates shards: {names}."


def _fits_in_memory(scope: Scope) -> bool:
    return scope.bytes < memory_bytes() / 2


def _rows_where(comparisons: Sequence[Comparison], holds: Callable[[Comparison], bool]) -> str:
    return ", ".join(row_name(race.case) for race in comparisons if holds(race))


def _is_still_gaining(race: Comparison) -> bool:
    *lower, highest = (t for t in race.sweep if (t.side, t.reader) == ("raw", race.case.reader))
    chosen = highest.concurrency == race.raw.concurrency
    return chosen and bool(lower) and highest.rate > _STILL_GAINING * max(t.rate for t in lower)


def _is_mostly_starting(race: Comparison) -> bool:
    """A loader fills its shuffle window before the first batch, which an epoch does only once."""
    seconds = median(trial.seconds for trial in race.trials if trial.side == "shards")
    waiting = race.shards.first_batch_seconds / seconds
    return seconds < _SHORT_TRIAL_SECONDS or waiting > _MUCH_WAITING


def next_steps(
    comparisons: Sequence[Comparison], resizing: Resizing | None, settings: Settings
) -> Iterator[str]:
    training = of_work(comparisons, "decode")
    if won := [race.shards.pipeline for race in training if race.winner == "shards"]:
        arguments = f'image_size={settings.image_size}, crop="random", flip=True'
        others = "".join(f", or {name}" for name in won[1:])
        yield f"Train with {won[0]}({settings.batch_size}, {arguments}){others}."
        if "split.to_tf_dataset" in won:
            yield "Give to_tf_dataset native=False, as here, to have shardkit decode."
    if resizing and resizing.speedup >= WORTH_RESIZING:
        saving = f" and save about {format_size(resizing.saved_bytes)}" * (resizing.saved_bytes > 0)
        yield f"To load {ratio(resizing.speedup)} as fast again{saving}: {resizing.command}"
    if any(race.winner == "inconclusive" for race in comparisons):
        yield f"To settle the inconclusive rows, run with --seconds {3 * settings.seconds:g}."
