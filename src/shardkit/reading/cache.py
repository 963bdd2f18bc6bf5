"""A cache bounded by weight, for indexes and open files."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Drops the oldest entries past `limit`.

    It takes no lock, so a hit is one dictionary lookup and a fork cannot leave it locked.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: dict[K, V] = {}
        self._weights: dict[K, int] = {}
        self.get = self._values.get

    def add(self, key: K, value: V, weight: int = 1) -> V:
        weights = self._weights.copy()
        excess = sum(weights.values()) + weight - self._limit
        for old, old_weight in weights.items():
            if excess <= 0:
                break
            excess -= old_weight
            self.drop(old)
        self._values[key] = value
        self._weights[key] = weight
        return value

    def drop(self, key: K) -> None:
        self._weights.pop(key, None)
        self._values.pop(key, None)
