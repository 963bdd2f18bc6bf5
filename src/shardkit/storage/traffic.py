"""Counting what is asked of storage, and what requests cost."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass

# The list prices of Cloud Storage's Standard class.
_DOLLARS_A_READ = 0.0004 / 1000
_DOLLARS_A_WRITE = 0.005 / 1000

# One lock for all counters, so that they can be pickled and a forked child can get a free one.
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass
class Traffic:
    """Counters for `Store.metered`, which threads may share. Another process gets a copy."""

    bytes: int = 0  # of files' content, as received
    requests: int = 0  # with the two kinds below; on local disk, reads
    retries: int = 0  # requests that repeat one that failed
    second_requests: int = 0  # requests that repeat one that is late

    def add(
        self, *, bytes: int = 0, requests: int = 0, retries: int = 0, second_requests: int = 0
    ) -> None:
        with _lock:
            self.bytes += bytes
            self.requests += requests
            self.retries += retries
            self.second_requests += second_requests


def request_price(reads: int, writes: int) -> float:
    """Return the approximate price in dollars. A page of a listing counts as a write."""
    return reads * _DOLLARS_A_READ + writes * _DOLLARS_A_WRITE
