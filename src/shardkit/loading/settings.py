"""The arguments that the loader and the framework adapters share, checked once."""

from __future__ import annotations

import logging
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardkit.errors import UsageError
from shardkit.loading.ranks import find_place
from shardkit.loading.state import MAX_COUNT, MAX_NUMBER, MAX_SEED, Layout, State
from shardkit.text import parse_size

log = logging.getLogger("shardkit")


def whole(name: str, value: Any, low: int, high: int = MAX_NUMBER) -> int:
    """Return `value` as a plain int, so that a NumPy integer does not reach a JSON state."""
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    limits = f"from {low} up" if high == MAX_NUMBER else f"from {low} to {high:,}"
    raise UsageError(f"{name} must be a whole number {limits}, not {value!r}.")


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


@dataclass(frozen=True)
class Settings:
    rank: int
    layout: Layout
    pad: bool
    start: State

    @classmethod
    def checked(
        cls,
        batch_size: int,
        rank: int | None,
        world_size: int | None,
        seed: int,
        epoch: int,
        shuffle: bool,
        remainder: str,
        memory: int | str,
    ) -> Settings:
        rank, world_size, source = find_place(rank, world_size)
        world_size = whole(f"The world size (from {source})", world_size, 1, MAX_COUNT)
        settings = cls(
            whole(f"The rank (from {source})", rank, 0, world_size - 1),
            Layout(world_size, whole("batch_size", batch_size, 1, MAX_COUNT)),
            one_of("remainder", remainder, ("drop", "pad")) == "pad",
            State(
                seed=whole("seed", seed, 0, MAX_SEED),
                epoch=whole("epoch", epoch, 0),
                shuffle=bool(shuffle),
                # One window is served while the next is read.
                window_bytes=min(max(1, parse_size(memory, "memory") // 2), MAX_NUMBER),
            ),
        )
        log.info("Reading as rank %d of %d, from %s.", rank, world_size, source)
        return settings

    def warn_if_empty(self, split: str, records: int) -> None:
        world_size, batch_size, _ = self.layout
        if not self.pad and records < world_size * batch_size:
            log.warning(
                "%s has %d records, fewer than one global batch of %d x %d, so it gives no "
                'batches. Lower batch_size or pass remainder="pad".',
                *(split, records, world_size, batch_size),
            )
