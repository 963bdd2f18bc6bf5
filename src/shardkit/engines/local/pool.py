"""Calls spread over workers. A worker that dies or stalls costs only a retry of its own call."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, NamedTuple, Self, TypeVar

from shardkit.engines.local.worker import DONE, Died, Worker
from shardkit.errors import ShardkitError

MAX_TRIES = 5

T = TypeVar("T")
R = TypeVar("R")


class Attempt(NamedTuple):
    retry: bool
    threads: int  # more than one when there are fewer calls left than workers


@dataclass
class _Call:
    item: Any
    tries: int = 0
    steps: int = 0
    heard: float = 0.0


class Pool:
    def __init__(self, size: int, preload: str, *, fork: bool = False) -> None:
        self.size, self._preload = size, preload
        # Two workers start now, to load while the caller prepares. Only these may be forked: by the
        # time more are needed, this process has threads.
        self._idle = [Worker(preload, fork=fork) for _ in range(min(size, 2))]
        self._busy: dict[Worker, _Call] = {}
        # Calls take about equally long, so the last round has this many. They share all the cores.
        self._last_round = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End every worker. A later call starts new ones."""
        workers, self._idle, self._busy = [*self._idle, *self._busy], [], {}
        for worker in workers:
            worker.kill()  # all at once, since each takes a while to give its memory back
        for worker in workers:
            worker.stop()

    def map(
        self,
        function: Callable[[T, Attempt], R],
        items: Sequence[T],
        *,
        advance: Callable[[int], None] = lambda _: None,
        patience: float = float("inf"),
        at_once: int | None = None,
    ) -> Iterator[R]:
        """Yield the results as they come. A first try that is silent for `patience` is stopped."""
        waiting, at_once = deque(map(_Call, items)), min(at_once or self.size, self.size)
        self._last_round = len(items) % self.size
        while waiting or self._busy:
            self._start(function, waiting, at_once)
            ready = wait([worker.connection for worker in self._busy], timeout=1)
            for worker, call in list(self._busy.items()):
                try:
                    if worker.connection in ready:
                        kind, value = worker.receive()
                        call.heard = time.monotonic()
                        if kind == DONE:
                            del self._busy[worker]
                            self._idle.append(worker)
                            self._start(function, waiting, at_once)
                            yield value
                        elif value:
                            call.steps += value
                            advance(value)
                    elif call.tries == 1 and time.monotonic() - call.heard > patience:
                        raise Died(0)
                except Died as death:
                    worker.stop()
                    del self._busy[worker]
                    advance(-call.steps)
                    waiting.appendleft(_retried(call, death))

    def _start(self, function: Callable[..., Any], waiting: deque[_Call], at_once: int) -> None:
        while waiting and len(self._busy) < at_once:
            threads = -(-self.size // self._last_round) if len(waiting) <= self._last_round else 1
            call = waiting.popleft()
            worker = self._idle.pop() if self._idle else Worker(self._preload)
            self._busy[worker] = call
            worker.submit(function, call.item, Attempt(call.tries > 0, threads))
            call.tries, call.heard = call.tries + 1, time.monotonic()


def _retried(call: _Call, death: Died) -> _Call:
    if call.tries == MAX_TRIES:
        raise ShardkitError(
            f"A worker process ended {MAX_TRIES} times on the same task (status {death.status}). "
            "If memory ran out, run the command again with fewer --workers: finished work is kept."
        ) from None
    return _Call(call.item, call.tries)
