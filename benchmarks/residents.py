"""Scripts that keep their process from one round to the next, and are idle in between.

Importing TensorFlow or torch takes longer than a round of benchmarks.decode measures.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from benchmarks import environments, measure

# Libraries print too, so the answers get the real standard output to themselves.
_SERVE = """
import gc, importlib, json, os, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
module, name = sys.argv[1].rsplit(".", 1)
function = getattr(importlib.import_module(module), name)
for line in sys.stdin:
    result = function(*json.loads(line))
    gc.collect()  # stops whatever still reads ahead
    print(json.dumps(result), file=answers, flush=True)
"""


class Residents(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._running: dict[str, tuple[subprocess.Popen[bytes], IO[str]]] = {}

    def call(self, function: str, *arguments: object, peer: str | None = None) -> measure.Run:
        """Like `measure.call`, for a function such as "peers.x.f" that measures itself."""
        if function not in self._running:
            self._running[function] = self._start(function, peer)
        (process, log), started = self._running[function], time.perf_counter()
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(arguments, default=str).encode() + b"\n")
        if not (answer := process.stdout.readline()):
            log.seek(0)
            raise measure.Failed(f"{function} ended with {process.wait()}:\n{log.read()[-2000:]}")
        seconds = time.perf_counter() - started
        return measure.Run(seconds, 0, 0, measure.Memory(), json.loads(answer))

    def _start(self, function: str, peer: str | None) -> tuple[subprocess.Popen[bytes], IO[str]]:
        python = [*environments.loopback_only(), environments.python(peer)] if peer else []
        folder = self.enter_context(measure.scratch())
        log = self.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        process = subprocess.Popen(
            [*(python or [sys.executable]), "-c", _SERVE, f"benchmarks.{function}"],
            bufsize=0,
            cwd=Path(__file__).parents[1],
            env=os.environ | environments.confined_to(folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        )
        return self.enter_context(process), log
