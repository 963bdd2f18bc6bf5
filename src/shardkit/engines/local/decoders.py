"""Judging a task's images in further processes: for speed, or to find one that is dangerous."""

from __future__ import annotations

import os
import signal
import threading
from typing import TYPE_CHECKING, Any, Self

from shardkit import images
from shardkit.engines.local.pool import MAX_TRIES
from shardkit.engines.local.worker import Died, Worker
from shardkit.errors import ShardkitError

if TYPE_CHECKING:
    from shardkit.writing.shard_builder import File, Verdict


SECONDS_PER_IMAGE = 120.0

# The signals of a crash. Any other, such as a kill for lack of memory, is not the image's fault.
_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


class Decoders:
    """Puts spare cores to work on a shard of small images, where threads only fight for the GIL.

    Each thread that asks gets a process. One shard of 80,000 thumbnails takes a fifth less time on
    two cores.
    """

    def __init__(self) -> None:
        self._workers: dict[int, Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.stop()

    def judge(self, files: list[File], rules: images.ImageRules) -> list[Verdict]:
        if (thread := threading.get_ident()) not in self._workers:
            self._workers[thread] = Worker(__name__)
        worker = self._workers[thread]
        worker.submit(_judge_all, files, rules)
        try:
            worker.receive()  # it has started
            replies = worker.receive()[1]
        except Died:
            os._exit(1)  # as if the decoder had run here: the pool then finds the image at fault
        return [
            images.Accepted._make((file, *reply)) if type(reply) is tuple else reply
            for file, reply in zip(files, replies, strict=True)
        ]


def _judge_all(files: list[File], rules: images.ImageRules) -> list[Any]:
    """Answer for an unchanged image with a plain tuple, without sending its bytes back."""
    verdicts = (images.judge(file, rules) if isinstance(file, bytes) else file for file in files)
    return [v[1:] if v[0] is file else v for file, v in zip(files, verdicts, strict=True)]


class Quarantine:
    """Judges each image in another process, to learn which one brought a worker down."""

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
