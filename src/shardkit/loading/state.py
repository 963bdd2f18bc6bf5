"""How far an epoch has got, and the JSON that says so.

A state holds no list of records. It holds what decides the order (seed, epoch, window size) and
how many steps were made under each layout, from which `epoch` works out what is left.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardkit.errors import UsageError

FORMAT = 2  # names the order that a state stands for; see `order` for the difference from 1
MAX_CHANGES = 1000  # of world size, batch size or workers, within one epoch
MAX_COUNT = 1 << 20  # of ranks, of workers, and of records in a batch
MAX_NUMBER = 1 << 62
MAX_SEED = (1 << 64) - 1


class Layout(NamedTuple):
    """What decides who gets which record."""

    world_size: int
    batch_size: int
    workers: int = 1  # processes that take turns to make one rank's batches

    @property
    def global_batch(self) -> int:
        return self.world_size * self.batch_size


class Identity(NamedTuple):
    dataset: str
    version: int
    split: str

    def __str__(self) -> str:
        return f"split {self.split} of dataset {self.dataset}, version {self.version}"


@dataclass(frozen=True, kw_only=True)
class State:
    """The same on every rank, since ranks step together."""

    seed: int
    epoch: int
    shuffle: bool
    window_bytes: int
    format: int = FORMAT
    history: tuple[tuple[Layout, int], ...] = ()  # each layout so far, with its steps

    def split_at(self, layout: Layout) -> tuple[tuple[tuple[Layout, int], ...], int]:
        """Return the history before `layout` took over, and the steps it has made since."""
        if self.history and self.history[-1][0] == layout:
            return self.history[:-1], self.history[-1][1]
        return self.history, 0

    def after(self, layout: Layout, steps: int) -> State:
        earlier, done = self.split_at(layout)
        return replace(self, history=(*earlier, (layout, done + steps))) if steps else self

    def encode(self, identity: Identity) -> dict[str, Any]:
        return {
            "format": self.format,
            **identity._asdict(),
            "seed": self.seed,
            "epoch": self.epoch,
            "shuffle": self.shuffle,
            "window_bytes": self.window_bytes,
            "history": [{**layout._asdict(), "steps": steps} for layout, steps in self.history],
        }

    @classmethod
    def decode(cls, saved: Mapping[str, Any], identity: Identity) -> State:
        """Check a saved state, and refuse one of another dataset, version or split."""
        if not isinstance(saved, Mapping):
            raise unusable(f"it is of type {type(saved).__name__}, not a dictionary")
        try:
            if saved["format"] not in range(1, FORMAT + 1):
                raise UsageError(
                    f"This loader state is in format {saved['format']!r:.20}, and this shardkit "
                    f"reads up to format {FORMAT}. Resume with the release that saved it."
                )
            _check_identity(Identity(*(saved[name] for name in Identity._fields)), identity)
            if len(saved["history"]) > MAX_CHANGES:
                raise UsageError(
                    f"This epoch was shared out again more than {MAX_CHANGES:,} times. Go on "
                    "with the next: call set_epoch instead of load_state_dict."
                )
            return cls(
                seed=_number(saved, "seed", 0, MAX_SEED),
                epoch=_number(saved, "epoch", 0),
                shuffle=bool(saved["shuffle"]),
                window_bytes=_number(saved, "window_bytes", 1),
                format=_number(saved, "format", 1),
                history=tuple(
                    (
                        Layout(*(_number(entry, name, 1, MAX_COUNT) for name in Layout._fields)),
                        _number(entry, "steps", 1),
                    )
                    for entry in saved["history"]
                ),
            )
        except (KeyError, TypeError) as error:
            raise unusable(f"{error} is missing" if type(error) is KeyError else error) from error


def unusable(fault: object) -> UsageError:
    return UsageError(f"This is no loader state ({fault}). Pass what state_dict() returned.")


def _number(saved: Mapping[str, Any], name: str, low: int, high: int = MAX_NUMBER) -> int:
    value = saved[name]
    if type(value) is not int or not low <= value <= high:
        raise unusable(f"{name} is {value!r:.40}")
    return value


def _check_identity(saved: Identity, own: Identity) -> None:
    if saved == own:
        return
    advice = "Open that one, or start a new epoch without the state."
    if saved._replace(version=own.version) == own:
        advice = f"Finish the epoch on open_dataset(..., version={saved.version})."
    raise UsageError(f"This loader state is of {saved}, but the loader reads {own}. {advice}")
