"""Judging images in a process of their own, to learn which one brought a worker down."""

from __future__ import annotations

import signal
from typing import Self

from shardkit import images
from shardkit.engines.local.pool import MAX_TRIES
from shardkit.engines.local.worker import Died, Worker
from shardkit.errors import ShardkitError

SECONDS_PER_IMAGE = 120.0

# What a decoder's own fault ends in. Any other signal came from outside and says nothing of it.
_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


class Quarantine:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def judge(self, data: bytes, rules: images.ImageRules) -> images.Accepted | images.Skipped:
        """Like `images.judge`. Skips an image that fails twice, the second time quite alone."""
        failed = False
        for _ in range(MAX_TRIES):
            try:
                return self._ask(data, rules)
            except TimeoutError:
                fault = f"the decoder took more than {SECONDS_PER_IMAGE:.0f} seconds on it"
            except Died as death:
                crashed = death.status >= 0 or -death.status in _CRASHES
                fault = "it crashes the decoder" if crashed else ""
            self._stop()
            if fault and failed:
                return images.Skipped("decoder_failure", fault)
            failed = failed or bool(fault)
        raise ShardkitError(
            f"The decoder was killed {MAX_TRIES} times on one image, probably for lack of memory. "
            "Run again with fewer --workers, or with --restart and a lower --max-image-pixels."
        )

    def _ask(self, data: bytes, rules: images.ImageRules) -> images.Accepted | images.Skipped:
        self._worker = self._worker or Worker("shardkit.images")
        self._worker.submit(images.judge, data, rules)
        self._worker.receive()  # it has started, so the time is the image's alone
        if not self._worker.connection.poll(SECONDS_PER_IMAGE):
            raise TimeoutError
        verdict: images.Accepted | images.Skipped = self._worker.receive()[1]
        return verdict

    def _stop(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None
