"""Local disk, or anything mounted like one. Start at `store`."""

from shardkit.storage.local.store import LocalStore

__all__ = ["LocalStore"]
