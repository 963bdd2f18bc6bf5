"""Work done ahead in threads, delivered in order, with bounded memory.

A loop over `map_ahead` or `run_ahead` can be left at once, by `break`, Ctrl-C or the end of the
program, even when loops are nested and their threads wait for a network that is down:

1. Leaving the loop closes its `Pool`, which drops the work not yet begun.
2. A thread of a closed pool that waits, for a result or in `pause`, gets `Stopped`. That leaves
   any loop that the thread itself was running, and so closes the next pool down.
3. Closing waits for the threads, so that none still uses what the caller frees next. The exception
   is a thread in an `abandonable` call, such as a request. It gets `Stopped` when the call returns.
"""

from __future__ import annotations

import atexit
import gc
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any, TypeVar

from shardkit.errors import ShardkitError

T = TypeVar("T")
R = TypeVar("R")

# Waiting threads look at a flag this often. The garbage collector may close a pool while any lock
# is held, so closing cannot take the lock of an Event to wake them.
_LOOK_SECONDS = 0.02
_GRACE_SECONDS = 0.25  # for an abandonable call to end by itself, as a healthy request does

# The garbage collector's latest phase is kept last. A callback written in Python would swallow a
# Ctrl-C that came during a collection.
_phases = OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(_phases.move_to_end)  # type: ignore[arg-type]


def bundles(
    items: Iterable[T], size: Callable[[T], int], most_bytes: int, most_items: int
) -> Iterator[list[T]]:
    """Group items until either limit is reached, so that a hand-over to a thread is worth it."""
    bundle, total = [], 0
    for item in items:
        bundle.append(item)
        total += size(item)
        if total >= most_bytes or len(bundle) == most_items:
            yield bundle
            bundle, total = [], 0
    if bundle:
        yield bundle


def map_ahead(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    threads: int,
    budget: int | None = None,
    cost: Callable[[T], int] = lambda _: 1,
    overtaking: int = 0,
) -> Generator[R]:
    """Yield `function(item)` in order, with items that cost up to `budget` started ahead.

    The default is two items a thread. One item always runs, whatever it costs. While the oldest is
    late, those that finish behind it make room for new ones, up to a cost of `overtaking`. Closing
    the generator drops the work not yet begun and ends the threads.
    """
    limit = 2 * threads if budget is None else budget
    pending: deque[tuple[Future[R], int]] = deque()
    spent = 0
    behind, room = 1, 0  # the next that may overtake the oldest, and the room that others made
    with closing(Pool(threads)) as pool:

        def overtakes(future: Future[R]) -> bool:
            if not (oldest := pending[0][0]).done():
                pool.first_done([oldest, future])
            return not oldest.done()

        for item in items:
            price = cost(item)
            while pending and spent + price > limit + room:
                if room < overtaking and behind < len(pending) and overtakes(pending[behind][0]):
                    behind, room = behind + 1, room + pending[behind][1]
                else:
                    behind, room, spent = 1, 0, spent - pending[0][1]
                    yield pool.result(pending.popleft()[0])
            pending.append((pool.submit(function, item), price))
            spent += price
        while pending:
            yield pool.result(pending.popleft()[0])


def run_ahead(items: Generator[T]) -> Generator[T]:
    """Yield the items, each made in a thread while the caller has the one before.

    Closing stops the item in the making at its next wait, and closes `items`.
    """

    def step(_: None) -> list[T]:
        return list(islice(items, 1))

    pool = Pool(1)
    try:
        coming = pool.submit(step, None)
        while made := pool.result(coming):
            coming = pool.submit(step, None)
            yield made.pop()
    finally:
        if pool.close():  # otherwise it may be running, and closes when its thread drops it
            items.close()


class Stopped(SystemExit):
    """Unwinds a thread whose pool was closed. Like any SystemExit, it ends a thread silently."""


def abandonable(call: Callable[[], R]) -> R:
    """Make a call that may block on the network, and uses nothing that its caller frees."""
    thread = current_thread()
    if not isinstance(thread, _Worker) or thread.abandonable:
        return call()
    thread.abandonable = True
    try:
        _stop_if_closed()
        return call()
    finally:
        thread.abandonable = False
        if thread.pool.is_past_grace():
            raise Stopped


def pause(seconds: float) -> None:
    """Sleep, unless this thread's pool is closed meanwhile."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        _stop_if_closed()
        time.sleep(min(left, _LOOK_SECONDS))


class Pool:
    """Threads that anything may close at any time, or carry across a fork.

    A ThreadPoolExecutor would not do: the interpreter waits for its threads before it exits.
    """

    def __init__(self, threads: int) -> None:
        self.closed_at: float | None = None
        self._most, self._process = threads, os.getpid()
        self._threads: list[_Worker] = []
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any] | None]
        self._jobs = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, function: Callable[[T], R], item: T) -> Future[R]:
        self._refuse_fork()
        future: Future[R] = Future()
        self._unfinished.add(future)
        self._jobs.put((future, function, item))
        if not self.closed_at and len(self._threads) < min(len(self._unfinished), self._most):
            self._threads.append(thread := _Worker(self))
            thread.start()
        return future

    def result(self, future: Future[R]) -> R:
        self._refuse_fork()
        return (future if future.done() else self.first_done([future])).result()

    def first_done(self, futures: Collection[Future[R]]) -> Future[R]:
        self._refuse_fork()
        while not (done := wait(futures, _LOOK_SECONDS, FIRST_COMPLETED).done):
            _stop_if_closed()
            if self.closed_at:  # only at the program's end does a pool close under its user
                raise Stopped
        return done.pop()

    def close(self) -> bool:
        """Drop the work not yet begun, wait for the rest, and return whether all has ended."""
        if os.getpid() != self._process:
            return False
        self.stop()
        # The garbage collector interrupts code that may hold a lock which the threads need.
        if list(_phases)[-1] == "start" or current_thread() in self._threads:
            return False
        return all([thread.wait() for thread in self._threads])  # noqa: C419 - wait for each

    def stop(self) -> None:
        """Tell the threads to end, without waiting."""
        if self.closed_at is None:
            # Nested pools count from when the outermost closed, or their graces would add up.
            self.closed_at = _own_pool_closed_at() or time.monotonic()
            for _ in self._threads:
                self._jobs.put(None)

    def is_past_grace(self) -> bool:
        return self.closed_at is not None and time.monotonic() > self.closed_at + _GRACE_SECONDS

    def work(self) -> None:
        while job := self._jobs.get():
            if self.closed_at is None:
                self._run(*job)
            del job  # or an idle thread would keep its last result alive

    def _run(self, future: Future[R], function: Callable[[T], R], item: T) -> None:
        try:
            result = function(item)
        except BaseException as error:
            self._unfinished.discard(future)
            future.set_exception(error)
        else:
            self._unfinished.discard(future)
            future.set_result(result)

    def _refuse_fork(self) -> None:
        if os.getpid() != self._process:
            raise ShardkitError(
                "This loop was begun before the process forked, and its threads did not come "
                "along. Begin a new loop in the child."
            )


class _Worker(Thread):
    def __init__(self, pool: Pool) -> None:
        super().__init__(target=pool.work, name="shardkit", daemon=True)
        self.pool, self.abandonable = pool, False

    def wait(self) -> bool:
        """Wait for the thread of a closed pool. Return False if it was abandoned instead."""
        while self.is_alive():
            if self.pool.is_past_grace() and self.abandonable:
                return False
            self.join(_LOOK_SECONDS)
        return True


def _own_pool_closed_at() -> float | None:
    thread = current_thread()
    return thread.pool.closed_at if isinstance(thread, _Worker) else None


def _stop_if_closed() -> None:
    if _own_pool_closed_at():
        raise Stopped


@atexit.register
def _close_open_pools() -> None:
    """A daemon thread that is in native code when the interpreter ends can abort the process."""
    workers = [thread for thread in threading.enumerate() if isinstance(thread, _Worker)]
    for worker in workers:
        worker.pool.stop()
    for worker in workers:
        worker.wait()
