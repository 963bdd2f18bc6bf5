"""Asking again when a read is late, and taking whichever answer comes first.

Among thousands of requests a few stall, and in synchronous training one stalled read holds up every
rank. The same request on another connection is nearly always answered at once.

A read is sent from its caller's own thread, so one that is on time costs almost nothing here. A
watcher looks at all open reads every few milliseconds, and repeats a late one in a new thread. The
first to be answered cuts the others' connections.

A read is late in either of two ways, both judged against recent reads. It has been silent for much
longer than they ever were: that finds a stall early, however large the read. Or it has taken much
longer than those of about its size: that finds a trickle. If everything is late, asking twice only
adds load, so there is an allowance.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException

from shardkit.storage.gcs.connections import Line, Response
from shardkit.storage.gcs.failures import PASSING
from shardkit.storage.traffic import Traffic

_LOOK_SECONDS = 0.005
_RECENT_READS = 100
_LATE_FACTOR = 2.0  # times the seconds that nine in ten of them stayed within
_NEVER_LATE_SECONDS = 0.04
_FIRST_LATE_SECONDS = 0.25  # of silence, while there are no recent reads at all
_MOST_REQUESTS = 4  # for one read; each is given twice as long as the one before

_EARNED_BY_A_READ = 0.03
_FIRST_ALLOWANCE, _MOST_ALLOWANCE = 2.0, 20.0
# When every read waits behind a stalled one, nothing is earned. So a read that has been silent this
# long is repeated without allowance, though only one in any such time.
_OVERDRAFT_SECONDS = 0.25

Send = Callable[[Line], Response]


@dataclass(eq=False)
class _Read:
    send: Send
    size_class: int | None
    traffic: Traffic | None
    lines: list[Line] = field(default_factory=lambda: [Line()])  # the first is the caller's own
    answer: Response | None = None  # if a later request won
    is_late: bool = False  # at the watcher's last look

    def new_line(self) -> Line:
        self.is_late = False
        self.lines.append(Line())
        return self.lines[-1]

    def silence(self, now: float) -> float:
        return now - max(line.heard_at for line in self.lines)


class SecondRequests:
    """One process's open reads, and how long its recent ones took."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[_Read, None] = {}  # the oldest first
        recent = partial(deque[float], maxlen=_RECENT_READS)
        self._silences = recent()  # each read's longest
        self._times: dict[int | None, deque[float]] = defaultdict(recent)  # by size class
        self._allowance, self._overdrawn_at = _FIRST_ALLOWANCE, 0.0
        self._watching = False

    def first_answer(self, send: Send, size: int | None, traffic: Traffic | None) -> Response:
        """Call `send`, more than once if it is late. `size` is the reply's, if that is known."""
        # Sizes within a factor of four count as alike, and so do all under 64 KiB.
        size_class = None if size is None else max(size.bit_length() - 15, 0) // 2
        read = _Read(send, size_class, traffic)
        try:
            with self._lock:
                self._open[read] = None
                self._allowance = min(self._allowance + _EARNED_BY_A_READ, _MOST_ALLOWANCE)
                self._watching = self._watching or _started(self._watch)
            return self._timed(read, read.lines[0])
        except (OSError, HTTPException):
            if read.answer is None:
                raise
            return read.answer
        finally:
            with self._lock:
                self._open.pop(read, None)
            for line in read.lines[1:]:
                line.cut()

    def _timed(self, read: _Read, line: Line) -> Response:
        response = read.send(line)
        if response.status not in PASSING:
            with self._lock:
                self._silences.append(line.longest_silence)
                if read.size_class is not None:
                    self._times[read.size_class].append(line.heard_at - line.began)
        return response

    def _watch(self) -> None:
        time.sleep(_LOOK_SECONDS)
        while self._look():
            time.sleep(_LOOK_SECONDS)

    def _look(self) -> bool:
        """Repeat the reads that are due. Return whether any are open."""
        with self._lock:
            is_any_open = self._watching = bool(self._open)
            repeats = [(read, read.new_line()) for read in self._due()]
        for read, line in repeats:
            _started(partial(self._ask_again, read, line))
        return is_any_open

    def _due(self) -> Iterator[_Read]:
        """Look at every open read, and yield those that are to be repeated now."""
        now = time.monotonic()
        most_silence = _limit(self._silences) if self._silences else _FIRST_LATE_SECONDS
        most_time = {size_class: _limit(times) for size_class, times in self._times.items()}
        for read in self._open:
            patience = 2 ** (len(read.lines) - 1)
            is_late = len(read.lines) < _MOST_REQUESTS and (
                read.silence(now) > patience * most_silence
                or now - read.lines[-1].began > patience * most_time.get(read.size_class, math.inf)
            )
            # Only at the second look: after the process was held up, every read seems late, though
            # its answer has come.
            was_late, read.is_late = read.is_late, is_late
            if was_late and is_late and self._spend_on(read, now):
                yield read

    def _spend_on(self, read: _Read, now: float) -> bool:
        if self._allowance >= 1:
            self._allowance -= 1
        elif min(read.silence(now), now - self._overdrawn_at) >= _OVERDRAFT_SECONDS:
            self._overdrawn_at = now
        else:
            return False
        return True

    def _ask_again(self, read: _Read, line: Line) -> None:
        if read.traffic:  # first, because the caller goes on as soon as there is an answer
            read.traffic.add(requests=1, second_requests=1)
        with suppress(OSError, HTTPException):  # the first request may still be answered
            if (response := self._timed(read, line)).status not in PASSING:
                read.answer = response
                read.lines[0].cut()


def _limit(recent: deque[float]) -> float:
    return max(_LATE_FACTOR * sorted(recent)[len(recent) * 9 // 10], _NEVER_LATE_SECONDS)


def _started(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=work, name="second-requests", daemon=True).start()
    except RuntimeError:  # no more threads can start, and the read can do without
        return False
    return True
