"""A child process that runs calls one at a time, and never outlives its parent.

Unless it is forked, it is a fresh interpreter that does not import `__main__`, as `multiprocessing`
would. So it works from notebooks and unguarded scripts, whatever start method they have chosen.
"""

from __future__ import annotations

import gc
import importlib
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

from shardkit.engines.local.forking import Forked
from shardkit.errors import ShardkitError, StorageError

_START = "import sys; from shardkit.engines.local.worker import serve; serve(*sys.argv[1:])"

READY, TICK, DONE, FAILED = range(4)

_TICK_SECONDS = 0.1

_parent: Connection[Any, Any]
_unreported, _reported_at = 0, 0.0


class Died(Exception):
    """The worker ended in the middle of a call. A negative status is a signal."""

    def __init__(self, status: int) -> None:
        self.status = status


class Worker:
    def __init__(self, preload: str, *, fork: bool = False) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = (_fork if fork else _spawn)(theirs, preload)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Start a call. If the worker is dead, `receive` says so."""
        try:
            self.connection.send((function, arguments))
        except OSError:
            self.kill()

    def receive(self) -> tuple[int, Any]:
        """Return the next READY, TICK or DONE message. Raises Died, or what the call raised."""
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            raise Died(self._process.wait()) from None
        if kind == FAILED:
            raise value
        return kind, value

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self.connection.close()


def _spawn(connection: Connection[Any, Any], preload: str) -> subprocess.Popen[bytes]:
    # One thread each: the pool fills the cores, and NumPy starts faster.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START, str(connection.fileno()), str(os.getpid()), preload],
        pass_fds=[connection.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        process_group=0,  # so that Ctrl-C reaches only the parent
    )


def _fork(connection: Connection[Any, Any], preload: str) -> Forked:
    importlib.import_module(preload)
    # Arrow loads pandas, if installed, at its first conversion. Now, that serves all processes.
    importlib.import_module("pyarrow").array([0])
    return Forked(partial(serve, str(connection.fileno()), str(os.getpid()), preload))


def tick(steps: int, pause: float = _TICK_SECONDS) -> None:
    """Report progress from inside a call, but not within `pause` of the last report."""
    global _unreported, _reported_at
    _unreported += steps
    if (now := time.monotonic()) - _reported_at >= pause:
        _parent.send((TICK, _unreported))
        _unreported, _reported_at = 0, now


def serve(descriptor: str, parent: str, preload: str) -> None:
    global _parent
    _parent = Connection(int(descriptor))
    threading.Thread(target=_follow, args=[int(parent)], daemon=True).start()
    # Records make many small tuples and no cycles, so frequent collections would only cost time.
    gc.set_threshold(100_000)
    importlib.import_module(preload)
    gc.freeze()
    try:
        while True:
            function, arguments = _parent.recv()
            _parent.send((READY, None))
            reply = _call(function, arguments)
            if _unreported:
                tick(0, pause=0)
            _parent.send(reply)
            # It may be a whole archive's listing, and this process may now be idle for long.
            del reply
            if arrow := sys.modules.get("pyarrow"):
                arrow.default_memory_pool().release_unused()
    except (EOFError, OSError):
        os._exit(0)


def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[int, Any]:
    try:
        return DONE, function(*arguments)
    except ShardkitError as error:
        return FAILED, error
    except OSError as error:
        return FAILED, StorageError(str(error))
    except MemoryError:
        return FAILED, ShardkitError("Out of memory. Run the command again with fewer --workers.")
    except Exception:
        return FAILED, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
