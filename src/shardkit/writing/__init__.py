"""One shard from its part of the plan."""
