from shardkit.upkeep.repair.run import repair as repair  # MOVED
