from shardkit.upkeep.verify import verify as verify  # MOVED
