from shardkit.planning.recorded_options import *  # noqa: F403  # MOVED
