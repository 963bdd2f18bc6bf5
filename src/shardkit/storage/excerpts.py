from shardkit.storage.store import Excerpt as Excerpt  # MOVED
from shardkit.storage.store import Parts as Parts
