from shardkit.upkeep.report import report as report  # MOVED
