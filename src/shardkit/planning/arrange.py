from shardkit.planning.balance import shuffled as shuffled  # MOVED
