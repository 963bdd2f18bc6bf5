from shardkit.upkeep.audit import audit as audit  # MOVED
