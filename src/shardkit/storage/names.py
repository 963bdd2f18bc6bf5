from shardkit.storage.store import escape_name as escape_name  # MOVED
from shardkit.storage.store import unescape_name as unescape_name
