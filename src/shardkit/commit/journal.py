from shardkit.commit.protocol import CommitProtocol as Journal  # noqa  # MOVED
