from shardkit.storage.traffic import request_price  # noqa: F401  # MOVED
