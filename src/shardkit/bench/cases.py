"""What the user asks of a run, and the cases that a run is made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardkit.errors import UsageError

Side = Literal["raw", "shards"]
SIDES: tuple[Side, Side] = ("raw", "shards")
SIDE_NAMES = {"raw": "raw files", "shards": "shards"}

READERS = {"python": "Python", "tensorflow": "TensorFlow", "torch": "PyTorch"}
BATCH_SIZE = 64
UNTUNED = 0  # as a concurrency: the reader's own default

_MOST_SECONDS = 86_400
_MOST_REPEATS = 100
_MOST_CONCURRENCY = 512
_LARGEST_IMAGE = 2048


@dataclass(frozen=True, kw_only=True)
class Case:
    """What one race compares. Both sides are always shuffled.

    bytes           the encoded images only: the fastest of all readers against `split.loader`
    decode          the training race: a framework's usual pipeline against shardkit's for it
    same decoder    shardkit's decoder on both sides, so that only the storage differs
    """

    reader: str
    cache: Literal["cold", "remote"]
    decode: bool = False
    same_decoder: bool = False
    random: bool = False  # no race reads a record at a time, but results.json has the field

    @property
    def work(self) -> str:
        return "same decoder" if self.same_decoder else "decode" if self.decode else "bytes"


@dataclass(frozen=True, kw_only=True)
class Settings:
    seconds: float = 60
    repeats: int = 3
    readers: Sequence[str] = tuple(READERS)
    concurrency: Sequence[int] = ()  # empty leaves the sweep to each reader
    consume: float | None = None
    image_size: int = 224
    batch_size: int = BATCH_SIZE

    def __post_init__(self) -> None:
        if not isinstance(self.seconds, int | float) or not 0 < self.seconds <= _MOST_SECONDS:
            raise UsageError(
                f"--seconds must be above 0 and at most {_MOST_SECONDS:,}, not {self.seconds!r}."
            )
        if not _within(self.repeats, _MOST_REPEATS):
            raise UsageError(f"--repeats must be from 1 to {_MOST_REPEATS}, not {self.repeats!r}.")
        if not self.readers or not set(self.readers) <= set(READERS):
            raise UsageError(
                f"--readers takes one or more of {', '.join(READERS)}, not {list(self.readers)}."
            )
        if not all(_within(level, _MOST_CONCURRENCY) for level in self.concurrency):
            raise UsageError(
                f"--concurrency takes whole numbers from 1 to {_MOST_CONCURRENCY}, "
                f"not {list(self.concurrency)}."
            )
        if not _within(self.image_size, _LARGEST_IMAGE):
            raise UsageError(
                f"--image-size must be from 1 to {_LARGEST_IMAGE:,} pixels, "
                f"not {self.image_size!r}."
            )
        if self.consume is not None and not (
            isinstance(self.consume, int | float) and 1e-3 <= self.consume <= 1e12
        ):
            raise UsageError(
                f"--consume must be the images a second that one accelerator takes, such as 4000, "
                f"not {self.consume!r}."
            )


def _within(value: object, most: int) -> bool:
    return isinstance(value, int) and 1 <= value <= most
