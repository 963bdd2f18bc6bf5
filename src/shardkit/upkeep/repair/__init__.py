"""`repair`: rebuild what `verify` finds damaged. `run.py` takes the kinds of file in this order:

    manifest.py     from its copy under .shardkit/, since all else is checked against it
    shards.py       from the shard's own intact records, and source files for the others
    indexes.py      from their shard
    key_tables.py   from the shards and indexes of their commit

The derived files come last. `source.py` reads a commit's source again, and `staging.py` keeps each
new file out of sight until it is whole.
"""
