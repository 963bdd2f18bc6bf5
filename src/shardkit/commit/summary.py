from shardkit.stages.summary import SplitSummary as SplitSummary, Summary as Summary  # noqa  # MOVED
