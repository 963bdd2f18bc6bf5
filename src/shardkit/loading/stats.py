"""What the trainer waited for: storage, decoding or its own transform."""

from __future__ import annotations

from dataclasses import astuple, dataclass, field

from shardkit.text import counted, format_size

_CAUSES = ("storage", "decoding", "transform")


@dataclass(frozen=True)
class Wait:
    """Seconds for which the trainer was kept waiting, by cause."""

    storage: float = 0
    decoding: float = 0
    transform: float = 0

    @classmethod
    def of(cls, seconds: float, storage: float, decoding: float, transform: float) -> Wait:
        """Divide a step's wait. What was not for storage goes by the work that its batch took."""
        rest = max(0.0, seconds - storage)
        share = transform / (decoding + transform) if transform else 0
        return cls(storage, rest * (1 - share), rest * share)

    @property
    def seconds(self) -> float:
        return self.storage + self.decoding + self.transform

    @property
    def cause(self) -> str:
        """The largest part: "storage", "decoding" or "transform"."""
        return max(_CAUSES, key=lambda cause: getattr(self, cause))

    def __add__(self, other: Wait) -> Wait:
        return Wait(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        parts = ", ".join(f"{cause} {getattr(self, cause):.3f}" for cause in _CAUSES)
        return f"{self.seconds:.3f} s ({parts})"


@dataclass(frozen=True)
class Stats:
    """A loader's figures in this process, over all its loops so far."""

    steps: int = 0
    waited: Wait = field(default_factory=Wait)  # in all steps
    last: Wait = field(default_factory=Wait)
    slowest: Wait = field(default_factory=Wait)
    slowest_step: int = 0  # counted from 1
    skipped: int = 0  # damaged records
    bytes: int = 0
    requests: int = 0
    retries: int = 0
    second_requests: int = 0  # sent because the first was late

    def __str__(self) -> str:
        return (
            f"{counted(self.steps, 'step')} waited {self.waited}. The slowest, step "
            f"{self.slowest_step:,}, waited {self.slowest}. Read {format_size(self.bytes)} in "
            f"{counted(self.requests, 'request')}, with "
            f"{counted(self.retries, 'retry', 'retries')} and "
            f"{counted(self.second_requests, 'second request')}. "
            f"Skipped {counted(self.skipped, 'damaged record')}."
        )
