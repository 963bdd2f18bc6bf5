"""A framework's Timer in a process of its own, called as if it were here.

TensorFlow and torch can crash when loaded together, and the caller's process should not be left
holding either. The child does nothing between calls, so it disturbs no other reader's trial.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from shardkit.bench.cases import Case, Side
from shardkit.bench.sample import Sample, Target
from shardkit.bench.trials import CannotRun, Reader, Timer, Trial
from shardkit.errors import ShardkitError

_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2"}
_EXIT_SECONDS = 5


class TimerInProcess:
    """Starts loading the framework at once. Every method raises CannotRun if the child has died."""

    def __init__(self, name: str, target: Target, image_size: int) -> None:
        self._name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        path = os.pathsep.join(filter(None, sys.path))
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": path},
        )
        self._send((name, target, image_size))

    def version(self) -> str:
        return str(self._call("version"))

    def raw_levels(self, case: Case) -> list[int]:
        return list(self._call("raw_levels", case))

    def trial(self, case: Case, side: Side, count: int, concurrency: int) -> Trial:
        trial: Trial = self._call("trial", case, side, count, concurrency)
        return trial

    def close(self) -> None:
        # Ending its input lets the child end its own workers first.
        with suppress(BrokenPipeError, subprocess.TimeoutExpired):
            assert self._child.stdin
            self._child.stdin.close()
            self._child.wait(_EXIT_SECONDS)
        with self._log, suppress(BrokenPipeError), self._child:
            self._child.kill()

    def _send(self, message: object) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):  # the missing reply will show it
            self._child.stdin.write(pickle.dumps(message))
            self._child.stdin.flush()

    def _call(self, *call: object) -> Any:
        assert self._child.stdout
        self._send(call)
        try:
            reply = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._child.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            reason = f"its process ended with status {status}: {last_line[:300]}"
            raise CannotRun(self._name, reason) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


def _reader(name: str, target: Target, image_size: int) -> Reader:
    if name == "tensorflow":
        from shardkit.bench.with_tensorflow import TensorFlowReader

        return TensorFlowReader(Sample(target), image_size)
    from shardkit.bench.with_torch import TorchReader

    return TorchReader(Sample(target), image_size)


def _listen(parent: BinaryIO, calls: SimpleQueue[Any]) -> None:
    """Pass calls on. When the parent closes the pipe or dies, end at once, even in a trial."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            calls.put(pickle.load(parent))
    _leave(0)


def _leave(status: int) -> None:
    for worker in multiprocessing.active_children():
        worker.terminate()
    os._exit(status)


def _serve() -> None:
    calls: SimpleQueue[Any] = SimpleQueue()
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # whatever a framework prints goes to the log
        start = pickle.load(requests)
        threading.Thread(target=_listen, args=(requests, calls), daemon=True).start()
        try:
            timer = Timer(_reader(*start))
            while True:
                method, *arguments = calls.get()
                try:
                    reply = getattr(timer, method)(*arguments)
                except (ShardkitError, CannotRun) as error:
                    reply = error
                replies.write(pickle.dumps(reply))
                replies.flush()
        except BaseException:  # a usual exit would wait for the pipe that `_listen` is reading
            traceback.print_exc()
            _leave(1)


if __name__ == "__main__":
    _serve()
