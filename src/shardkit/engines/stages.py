"""The stages under one name, for an engine to schedule. `shardkit/stages/` holds them."""

from shardkit.stages.begin import begin, preflight
from shardkit.stages.commit import commit
from shardkit.stages.plan import listing_parts, plan
from shardkit.stages.write import write_shard, write_tasks

__all__ = ["begin", "commit", "listing_parts", "plan", "preflight", "write_shard", "write_tasks"]
