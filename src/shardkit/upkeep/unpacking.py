from shardkit.upkeep.unpack import unpack as unpack  # MOVED
