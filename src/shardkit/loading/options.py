"""The arguments of every reader, declared once.

`Split.loader` and its siblings take their signatures from these classes. What needs no more than
the arguments themselves is checked here; `crops` and `decoding` check the rest.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from shardkit.errors import UsageError
from shardkit.loading.state import MAX_COUNT, MAX_NUMBER, MAX_SEED, State
from shardkit.text import parse_size

log = logging.getLogger("shardkit")


@dataclass(frozen=True)
class Options:
    """What all readers take. docs/training.md explains each."""

    batch_size: int
    _: KW_ONLY
    # Which records, and in what order
    rank: int | None = None
    world_size: int | None = None
    virtual_ranks: int | None = None
    seed: int = 0
    epoch: int = 0
    shuffle: bool = True
    weights: Any = None  # "balanced", or a number for each record; see docs/views.md
    remainder: Literal["drop", "pad"] | None = "drop"
    memory: int | str = "256MB"
    # Which pixels
    image_size: int | tuple[int, int] | None = None
    crop: Literal["center", "random"] = "center"
    crop_area: float | None = None
    flip: bool = False
    resize: int | tuple[int, int] | None = None
    interpolation: str = "bilinear"
    # In what form
    channels_first: bool | None = None
    dtype: Any = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._set("batch_size", whole("batch_size", self.batch_size, 1, MAX_COUNT))
        self._set("seed", whole("seed", self.seed, 0, MAX_SEED))
        self._set("epoch", whole("epoch", self.epoch, 0))
        self._set("memory", parse_size(self.memory, "memory"))
        one_of("remainder", self.remainder, ("drop", "pad"))
        if self.virtual_ranks is not None:
            self._set("virtual_ranks", whole("virtual_ranks", self.virtual_ranks, 1, MAX_COUNT))

    @property
    def pad(self) -> bool:
        return self.remainder == "pad"

    def start_of(self, epoch: int) -> State:
        """Return the state before the first step of an epoch."""
        return State(
            seed=self.seed,
            epoch=whole("epoch", epoch, 0),
            shuffle=bool(self.shuffle),
            # One window is served while the next is read.
            window_bytes=min(max(1, int(self.memory) // 2), MAX_NUMBER),
        )

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class TfOptions(Options):
    as_dict: bool = False
    native: bool = True  # with False, the loader feeds TensorFlow on local disk too


@dataclass(frozen=True, kw_only=True)
class LoaderOptions(Options):
    transform: Callable[[Any], Any] | None = None
    sample_transform: Callable[[Any, Any], Any] | None = None
    on_damage: Literal["raise", "skip"] = "raise"
    device: str = "cpu"
    threads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("on_damage", self.on_damage, ("raise", "skip"))
        if self.threads is not None:
            self._set("threads", whole("threads", self.threads, 1, 1024))


@dataclass(frozen=True, kw_only=True)
class DataLoaderOptions(LoaderOptions):
    remainder: Literal["drop", "pad"] | None = None
    as_dict: bool = False
    # As torch's DataLoader takes them
    drop_last: bool | None = None
    num_workers: int = 0
    collate_fn: Callable[[list[Any]], Any] | None = None
    pin_memory: bool = False
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    multiprocessing_context: Any = None
    worker_init_fn: Callable[[int], None] | None = None
    timeout: float = 0
    generator: Any = None
    sampler: None = None

    def __post_init__(self) -> None:
        self._set("num_workers", whole("num_workers", self.num_workers, 0, 1024))
        if self.sampler is not None:
            raise UsageError(
                "dataloader shuffles and divides the records among the ranks by itself. Leave out "
                "sampler; to draw some records more often, pass weights."
            )
        # A loop that does not shuffle is an evaluation, which must not lose its last records.
        drop = self.shuffle if self.drop_last is None else self.drop_last
        remainder = "drop" if drop else "pad"
        if self.remainder is None:
            self._set("remainder", remainder)
        elif self.drop_last is not None and self.remainder != remainder:
            raise UsageError("drop_last and remainder disagree. Give one of them.")
        super().__post_init__()


def whole(name: str, value: Any, low: int, high: int = MAX_NUMBER) -> int:
    """Return `value` as a plain int, so that a NumPy integer does not reach a JSON state."""
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    limits = f"from {low} up" if high == MAX_NUMBER else f"from {low} to {high:,}"
    raise UsageError(f"{name} must be a whole number {limits}, not {value!r}.")


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value
