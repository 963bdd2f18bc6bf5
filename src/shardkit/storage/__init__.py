"""One small interface over local disk and Cloud Storage."""

from shardkit.storage.locations import canonical, is_remote, open_file, open_store, relative_to
from shardkit.storage.machine import (
    available_cores,
    memory_bytes,
    release_freed_memory,
    reuse_freed_memory,
)
from shardkit.storage.store import (
    REMOTE_READ_BYTES,
    WORK,
    Access,
    Excerpt,
    Parts,
    Stat,
    Store,
    Unavailable,
    Wanted,
    escape_name,
    unescape_name,
)
from shardkit.storage.traffic import Traffic, request_price

__all__ = [
    "REMOTE_READ_BYTES",
    "WORK",
    "Access",
    "Excerpt",
    "Parts",
    "Stat",
    "Store",
    "Traffic",
    "Unavailable",
    "Wanted",
    "available_cores",
    "canonical",
    "escape_name",
    "is_remote",
    "memory_bytes",
    "open_file",
    "open_store",
    "relative_to",
    "release_freed_memory",
    "request_price",
    "reuse_freed_memory",
    "unescape_name",
]
