import sys, shardkit.stages.plan_files as moved; sys.modules[__name__] = moved  # noqa  # MOVED
