from shardkit.stages.job import Job as Job, Run as Run  # noqa  # MOVED
