"""`shardkit.benchmark`: which races are held, and how they share the time.

The frameworks load in their own processes while the sample is chosen. Then come the bytes-only
race, a training race for each framework, the race with one decoder on both sides, and the trial of
`--resize`. The time that is left goes to more rounds of the races that are still in doubt.
"""

from __future__ import annotations

import os
import platform
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from shardkit.bench import accelerators, findings
from shardkit.bench.cases import READERS, UNTUNED, Case, Settings
from shardkit.bench.own_process import TimerInProcess
from shardkit.bench.race import Entrant, Race, Timing
from shardkit.bench.raw_files import container_of, first_pack, largest_split, main_commits
from shardkit.bench.report import claim_folder, write_report
from shardkit.bench.resizing import try_resizing, would_shrink
from shardkit.bench.results import Benchmark, Comparison, NotRun, Resizing, Scope, compare, of_work
from shardkit.bench.sample import Sample, Target
from shardkit.bench.trials import CannotRun, Timer
from shardkit.bench.with_python import PythonReader
from shardkit.errors import ShardkitError
from shardkit.progress import Progress, reporting
from shardkit.reading.manifests import load_manifest
from shardkit.storage import Access, available_cores, memory_bytes, open_store
from shardkit.text import format_size

_FIRST_LOOK = 32  # raw files checked before anything is timed or written
_MEASURING_SHARE = 0.95  # of the time; the rest is for the report
_LEAST_SHARE = 0.3  # of the time, for measuring, however long the frameworks took to load
_SHARES = {"bytes": 4, "decode": 5, "same decoder": 4, "resize": 2, "settling": 3}
_PACKAGES = ("shardkit", "numpy", "pillow", "pyarrow")


def benchmark(
    dest: str | os.PathLike[str],
    *,
    source: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    seconds: float = 60,
    repeats: int = 3,
    readers: Sequence[str] = tuple(READERS),
    concurrency: Sequence[int] = (),
    consume: float | None = None,
    image_size: int = 224,
    anonymous: bool = False,
    billing_project: str | None = None,
    progress: bool = False,
) -> Benchmark:
    """Race the usual training pipelines on raw files against shardkit's, in about `seconds`.

    Leaves nothing but the report, in the folder `out`. `source` is where the raw files are, if they
    have moved. `consume` is the images a second that one accelerator takes, and turns on advice.
    """
    began, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    load = os.getloadavg()[0] / (os.cpu_count() or 1)
    settings = Settings(
        seconds=seconds,
        repeats=repeats,
        readers=_listed(readers),
        concurrency=_listed(concurrency),
        consume=consume,
        image_size=image_size,
    )
    with reporting(progress) as shown, ExitStack() as processes:
        shown.stage("Choosing a sample")
        target = _target(dest, source, Access(anonymous, billing_project), processes)
        run = _Run(target, settings, processes, shown)
        if target.packed_from:
            shown.stage("Unpacking the sample, since there are no raw files")
            run.sample.unpack()
        run.sample.check_source(run.sample.take(_FIRST_LOOK))
        folder = None if out is None else claim_folder(out, [target.store.url, target.source.url])
        run.measure(began + seconds * _MEASURING_SHARE)
        comparisons, scope = run.comparisons(), run.scope  # while any unpacked files are there

    reading, storage = (of_work(comparisons, work) for work in ("bytes", "same decoder"))
    result = Benchmark(
        verdict=findings.verdict(comparisons),
        speedup=reading[0].speedup if reading else None,
        training_speedups={c.case.reader: c.speedup for c in of_work(comparisons, "decode")},
        storage_speedup=storage[0].speedup if storage else None,
        notes=list(findings.notes(comparisons, scope, load)),
        next_steps=list(findings.next_steps(comparisons, run.resizing, settings)),
        advice=list(accelerators.advise(comparisons, consume)),
        stragglers=list(accelerators.stragglers(comparisons, consume)),
        resizing=run.resizing,
        not_run=run.not_run,
        scope=scope,
        settings=settings,
        started=started,
        seconds=time.monotonic() - began,
        machine=_machine(),
        versions=run.versions,
        comparisons=comparisons,
    )
    if folder:
        write_report(result, folder)
    return result


class _Run:
    def __init__(
        self, target: Target, settings: Settings, processes: ExitStack, shown: Progress
    ) -> None:
        self._settings, self._shown = settings, shown
        self._races: list[Race] = []
        self._timers: dict[str, Timing] = {}
        self.not_run: list[NotRun] = []
        self.resizing: Resizing | None = None
        self.versions = {name: metadata.version(name) for name in _PACKAGES}
        self.versions["python"] = platform.python_version()
        for name in ("torch", "tensorflow"):
            if name in settings.readers and (reason := _obstacle(name, target)):
                self.not_run.append(NotRun(name, reason))
            elif name in settings.readers:
                timer = TimerInProcess(name, target, settings.image_size)
                self._timers[name] = processes.enter_context(closing(timer))
        self.sample = Sample(target)
        self._python = Timer(PythonReader(self.sample, settings.image_size))
        if "python" in settings.readers:
            self._timers["python"] = self._python
        remote = target.store.remote and target.source.remote
        self._bytes = Case(reader="python", cache="remote" if remote else "cold")

    @cached_property
    def scope(self) -> Scope:
        return _scope(self.sample)

    def comparisons(self) -> list[Comparison]:
        return [compare(race, self.scope) for race in self._races]

    def measure(self, deadline: float) -> None:
        for name, timer in list(self._timers.items()):
            self._shown.stage(f"Loading {READERS[name]}")
            with self._unless_it_cannot_run():
                self.versions[name] = timer.version()
        if not self._timers:
            return
        deadline = max(deadline, time.monotonic() + self._settings.seconds * _LEAST_SHARE)
        # Pillow in threads stands in for a framework that is not there.
        fed = list(self._timers)[:2]
        training = [replace(self._bytes, reader=name, decode=True) for name in fed]
        cases = [self._bytes, *training, replace(self._bytes, decode=True, same_decoder=True)]
        resize = would_shrink(self.sample, self._settings.image_size)
        steps = [*(case.work for case in cases), *["resize"] * resize, "settling"]

        def seconds_for(step: int) -> float:
            """Time that one step leaves goes to those after it."""
            shares = [_SHARES[name] for name in steps[step:]]
            return max(deadline - time.monotonic(), 0) * shares[0] / sum(shares)

        for step, case in enumerate(cases):
            self._shown.stage(f"Race {step + 1} of {len(cases)}: {findings.row_name(case)}")
            self._hold(case, seconds_for(step))
        if resize:
            self._try_resizing(cases[-1], seconds_for(len(cases)))
        self._settle(deadline)

    def _hold(self, case: Case, seconds: float) -> None:
        """Hold a race. If one of its readers fails, hold it again with the others, if any."""
        while self._timers and (case.work != "decode" or case.reader in self._timers):
            with self._unless_it_cannot_run():
                race = Race(self.sample.images)
                self._races.append(race.run(self._entrants(case), seconds, self._settings.repeats))
                return
            if case.decode:
                return

    def _entrants(self, case: Case) -> list[Entrant]:
        ours = self._timers[case.reader] if case.work == "decode" else self._python
        theirs = {case.reader: ours} if case.decode else self._timers
        entrants = [Entrant(ours, case, "shards", UNTUNED)]
        for name, timer in theirs.items():
            levels = sorted(set(self._settings.concurrency)) or timer.raw_levels(case)
            entrants += [Entrant(timer, replace(case, reader=name), "raw", n) for n in levels]
        return entrants

    def _try_resizing(self, case: Case, seconds: float) -> None:
        for loaded in of_work(self.comparisons(), case.work):
            self._shown.stage("Trying --resize on a few images")
            found = try_resizing(self._python, case, loaded.shards.images_per_second * seconds)
            if isinstance(found, NotRun):
                self.not_run.append(found)
            else:
                self.resizing = found

    def _settle(self, deadline: float) -> None:
        """Give rounds to inconclusive races in turn. One of a single round is left as asked."""
        most_rounds = 5 * self._settings.repeats - 4
        self._shown.stage("Settling close races")
        while doubtful := [
            race
            for race, comparison in zip(self._races, self.comparisons(), strict=True)
            if comparison.winner == "inconclusive"
            and race.rounds < most_rounds
            and race.case.reader in {*self._timers, "python"}  # not one that has failed since
            and time.monotonic() + race.round_seconds < deadline
        ]:
            with self._unless_it_cannot_run():
                min(doubtful, key=lambda race: race.rounds).add_round()
                continue
            return

    @contextmanager
    def _unless_it_cannot_run(self) -> Iterator[None]:
        """Note a reader's failure, and give it no more to do."""
        try:
            yield
        except CannotRun as error:
            name, reason = error.args
            self.not_run.append(NotRun(name, reason))
            if name != "python":
                self._timers.pop(name, None)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _target(
    dest: str | os.PathLike[str],
    source: str | os.PathLike[str] | None,
    access: Access,
    cleanup: ExitStack,
) -> Target:
    store = open_store(dest, access)
    manifest = load_manifest(store)
    if not manifest.splits:
        raise ShardkitError(f"{store.url} holds no records. Pack some images into it first.")
    split = largest_split(manifest)
    if source is not None:
        return Target(store, manifest, split, open_store(source, access))
    commit = first_pack(main_commits(manifest, split)[0], split, access)
    root, container = commit.root, container_of(commit, access)
    if container:
        root = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardkit-bench-"))
    return Target(store, manifest, split, open_store(root, access), container)


def _obstacle(name: str, target: Target) -> str | None:
    if find_spec(name) is None:
        return f"{name} is not installed; shardkit's `{name}` extra brings it"
    if name == "tensorflow" and (target.source.remote or target.store.remote):
        return "TensorFlow's own gs:// client is not measured"
    return None


def _machine() -> dict[str, str]:
    return {
        "system": f"{platform.system()} {platform.release()}",
        "processor": platform.machine(),
        "cores": str(available_cores()),
        "memory": format_size(memory_bytes()),
    }


def _scope(sample: Sample) -> Scope:
    entries = sample.shards.entries
    return Scope(
        dataset=sample.target.store.url,
        source=sample.target.source.url,
        split=sample.target.split,
        records=sum(entry.records for entry in entries),
        bytes=sum(entry.data.bytes for entry in entries),
        shards=len(entries),
        sampled_images=sample.images,
        sampled_shards=len(sample.rows),
        converted_images=sample.take(sample.images).converted,
        same_storage=_same_storage(sample),
        packed_from=sample.target.packed_from,
    )


def _same_storage(sample: Sample) -> bool:
    if sample.remote("raw") or sample.remote("shards"):
        return sample.remote("raw") and sample.remote("shards")
    # The files themselves, since a source may be a folder of links to another disk.
    part = sample.take(_FIRST_LOOK)
    raw = {os.stat(path).st_dev for path, _ in part.files()}
    return raw == {os.stat(path).st_dev for path, _ in part.spans()}
