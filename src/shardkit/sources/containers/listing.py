"""From a container's members to its listing."""

from __future__ import annotations

from shardkit.errors import ShardkitError
from shardkit.options import PackOptions
from shardkit.sources.containers.names import Inside


def read_member(inside: Inside, options: PackOptions) -> bytes:
    raise ShardkitError(f"Archives are not read: unpack {inside.archive} and give the folder.")
