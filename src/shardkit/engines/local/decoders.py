"""Spare cores for a shard of small images, on which threads would only fight for the GIL."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, Self

from shardkit import images
from shardkit.engines.local.worker import Died, Worker

if TYPE_CHECKING:
    from shardkit.writing.shard_builder import File, Verdict


class Decoders:
    """A process for each thread that asks, started when it first does."""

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
