"""Starting workers as copies of this process, which saves a pack about half a second."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.context import ForkProcess

_STOPS = {signal.SIGINT, signal.SIGTERM}

_allowed = False


def allow() -> None:
    """Vouch that this process has no threads that hold locks and no connections, until it packs.

    Only the `shardkit` program can know that. On macOS, system libraries make forking unsafe.
    """
    global _allowed
    _allowed = sys.platform == "linux"


def is_allowed() -> bool:
    return _allowed


class Forked(ForkProcess):
    """Runs `work` as a new interpreter would be run, and has the `kill` and `wait` of a Popen."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__()
        self._work = work
        # Until it has dropped our handlers, the child must not answer a Ctrl-C as if it were us.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            self.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def run(self) -> None:
        os.setpgid(0, 0)
        for number in _STOPS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        self._work()

    def wait(self) -> int:
        self.join()
        return self.exitcode or 0
