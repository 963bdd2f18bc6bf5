from shardkit.writing.shard_builder import Skip, Verdict  # MOVED

__all__ = ["Skip", "Verdict"]
