import sys, shardkit.stages.write as moved; sys.modules[__name__] = moved  # noqa  # MOVED
