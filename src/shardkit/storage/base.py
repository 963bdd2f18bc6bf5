from shardkit.storage.store import REMOTE_READ_BYTES as REMOTE_READ_BYTES  # MOVED
from shardkit.storage.store import WORK as WORK
