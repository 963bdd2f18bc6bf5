from shardkit.storage.machine import release_freed_memory, reuse_freed_memory  # noqa: F401  # MOVED
