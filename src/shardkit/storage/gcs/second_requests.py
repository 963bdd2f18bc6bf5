"""Asking again when a read is late, and taking whichever answer comes first.

Among thousands of requests a few stall, and in synchronous training one stalled read holds up every
rank. The same request on another connection is nearly always answered at once.

A read is sent from its caller's own thread, so one that is on time costs almost nothing here. A
watcher looks at all open reads every few milliseconds, and repeats a late one in a new thread. The
first to be answered cuts the others' connections.

A read is late when it has taken well over what recent reads of about its size took. While there are
none of those, it is late only when no byte has come for a while: a large first read on a slow link
is then left alone. If everything is late, asking twice only adds load, so there is an allowance.
"""

from __future__ import annotations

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
_RECENT_READS = 100  # of each size
_LATE_FACTOR = 2.0  # times the seconds within which nine in ten of them came
_NEVER_LATE_SECONDS = 0.05
_UNKNOWN_LATE_SECONDS = 0.25  # of silence, when there are no recent reads to compare with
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
    sent_at: float = field(default_factory=time.monotonic)  # its latest request
    heard_at: float = field(default_factory=time.monotonic)  # that, or the latest byte since
    received: int = 0
    is_late: bool = False

    def new_line(self) -> Line:
        self.sent_at = self.heard_at = time.monotonic()
        self.is_late = False
        self.lines.append(Line())
        return self.lines[-1]


class SecondRequests:
    """One process's open reads, and how long its recent ones took."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[_Read, None] = {}  # the oldest first
        self._recent: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_READS))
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
        began = time.monotonic()
        response = read.send(line)
        if read.size_class is not None and response.status not in PASSING:
            with self._lock:
                self._recent[read.size_class].append(time.monotonic() - began)
        return response

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                if not self._open:
                    self._watching = False
                    return
                repeats = [(read, read.new_line()) for read in self._due()]
            for read, line in repeats:
                if _started(partial(self._ask_again, read, line)) and read.traffic:
                    read.traffic.add(requests=1, second_requests=1)

    def _due(self) -> Iterator[_Read]:
        """Look at every open read, and yield those that are to be repeated now."""
        now = time.monotonic()
        usual = {size_class: _usual(took) for size_class, took in self._recent.items()}
        for read in self._open:
            if (received := sum(line.received for line in read.lines)) != read.received:
                read.received, read.heard_at = received, now
            # Only at the second look: after the process was held up, every read seems late, though
            # its answer has come.
            was_late, read.is_late = read.is_late, _is_late(read, usual, now)
            if was_late and read.is_late and self._spend_on(read, now):
                yield read

    def _spend_on(self, read: _Read, now: float) -> bool:
        if self._allowance >= 1:
            self._allowance -= 1
        elif now - max(read.heard_at, self._overdrawn_at) >= _OVERDRAFT_SECONDS:
            self._overdrawn_at = now
        else:
            return False
        return True

    def _ask_again(self, read: _Read, line: Line) -> None:
        with suppress(OSError, HTTPException):  # the first request may still be answered
            if (response := self._timed(read, line)).status not in PASSING:
                read.answer = response
                read.lines[0].cut()


def _usual(seconds: deque[float]) -> float:
    return sorted(seconds)[len(seconds) * 9 // 10]


def _is_late(read: _Read, usual: dict[int, float], now: float) -> bool:
    if len(read.lines) == _MOST_REQUESTS:
        return False
    patience: int = 2 ** (len(read.lines) - 1)
    if read.size_class in usual:
        limit = max(_LATE_FACTOR * usual[read.size_class], _NEVER_LATE_SECONDS)
        return now - read.sent_at > patience * limit
    # On a link where even the quickest reads take long, silence is no sign of a stall.
    limit = max(_LATE_FACTOR * min(usual.values(), default=0), _UNKNOWN_LATE_SECONDS)
    return now - read.heard_at > patience * limit


def _started(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=work, name="second-requests", daemon=True).start()
    except RuntimeError:  # no more threads can start, and the read can do without
        return False
    return True
