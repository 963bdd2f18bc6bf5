"""Time and memory of a command in a process of its own, and the state of the page cache. Linux."""

from __future__ import annotations

import json
import os
import random
import re
import resource
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import environments, sets

_ROOT = Path(__file__).parent.parent
_SAMPLE_SECONDS = 0.1
_LIMIT_SECONDS = 1800
_RESIDENT = re.compile(r"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB")

failures: list[str] = []


class Failed(Exception):
    """A run that ended badly or gave the wrong output, and so has no time."""


@dataclass
class Memory:
    """Peak resident bytes. The total is sampled, and counts shared pages once for each process."""

    total: int = 0
    largest: int = 0
    largest_child: int = 0


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    disk_bytes: int  # read from the device
    memory: Memory
    result: dict[str, Any] = field(default_factory=dict)


def median(runs: Sequence[Run]) -> float:
    return statistics.median(one.seconds for one in runs)


def timing(runs: Sequence[Run], part: str) -> list[Run]:
    """Return the runs with one of their results as the time."""
    return [replace(one, seconds=one.result[part]) for one in runs]


def run(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Run:
    """Measure a command and all the processes that it starts."""
    words, memory, ended = [str(word) for word in command], Memory(), threading.Event()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        process = subprocess.Popen(
            words,
            cwd=_ROOT,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        watcher = threading.Thread(target=_watch, args=(process.pid, memory, ended))
        watcher.start()
        try:
            status = process.wait()
            seconds = time.perf_counter() - started
        finally:
            ended.set()
            watcher.join()
            _end_group(process.pid)
        if status:
            log.seek(0)
            raise Failed(f"{shlex.join(words)} ended with {status}:\n{log.read()[-2000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Run(seconds, cpu, (after.ru_inblock - before.ru_inblock) * 512, memory)


def _watch(root: int, memory: Memory, ended: threading.Event) -> None:
    deadline = time.monotonic() + _LIMIT_SECONDS
    while not ended.wait(_SAMPLE_SECONDS if memory.total else 0.02):
        with suppress(psutil.NoSuchProcess):
            children = [_resident(child.pid) for child in psutil.Process(root).children(True)]
            peaks, sizes = zip(_resident(root), *children, strict=True)
            memory.largest_child = max(memory.largest_child, *peaks[1:], 0)
            memory.largest = max(memory.largest, *peaks)
            memory.total = max(memory.total, memory.largest, sum(sizes))
        if time.monotonic() > deadline:
            _end_group(root)


def _resident(pid: int) -> tuple[int, int]:
    """Return a process's peak and present bytes, or zeros once it has ended."""
    with suppress(OSError):
        if match := _RESIDENT.search(Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) * 1024, int(match[2]) * 1024
    return 0, 0


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def shardkit(*arguments: object) -> Run:
    return run([Path(sys.executable).with_name("shardkit"), *arguments])


def call(module: str, function: str, *arguments: object, peer: str | None = None) -> Run:
    """Measure a function of `benchmarks.<module>` in a new interpreter: ours, or a peer's.

    The function may return a dictionary. A "seconds" in it replaces the whole process's time.
    """
    python = [*environments.loopback_only(), environments.python(peer)] if peer else []
    with scratch() as folder:
        result, given = folder / "result.json", json.dumps(arguments, default=str)
        target = ["-m", "benchmarks.call", result, f"benchmarks.{module}", function, given]
        measured = run([*(python or [sys.executable]), *target], environments.confined_to(folder))
        found = json.loads(result.read_text())
    return replace(measured, seconds=found.get("seconds", measured.seconds), result=found)


def alternate(
    title: str,
    contenders: Mapping[str, Callable[[], Run]],
    rounds: int,
    once: Collection[str] = (),
    *,
    shuffle: bool = False,
) -> dict[str, list[Run]]:
    """Run the contenders in turn, round after round. One that fails is reported and dropped."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        order = [name for name in runs if number == 1 or name not in once]
        if shuffle:
            random.Random(number).shuffle(order)
        for name in order:
            earlier = runs[name]
            with reporting_failure(f"{title}, {name}"):
                earlier.append(contenders[name]())
                note(f"{title}, round {number}: {name} {earlier[-1].seconds:.3f} s")
            if len(earlier) < number:
                del runs[name]
    return runs


@contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Failed as failure:
        failures.append(what)
        note(f"FAILED: {what}: {failure}")


def finish() -> None:
    if failures:
        raise SystemExit(f"Failed: {'; '.join(failures)}")


def expect(what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise Failed(f"{found:,} {what}, not {wanted:,}")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    """Give an empty folder on the same disk as the sets."""
    with tempfile.TemporaryDirectory(prefix="scratch", dir=sets.work()) as folder:
        yield Path(folder)


def warm(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for file in _each_file(folder):
        while file.readinto(buffer):
            pass


def evict(folder: Path) -> None:
    """Drop this folder's files, and no others, from the page cache."""
    os.sync()  # pages that are not yet on disk would stay
    for file in _each_file(folder):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _each_file(folder: Path) -> Iterator[Any]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(f"{parent}/{name}", "rb", 0) as file:
                yield file
