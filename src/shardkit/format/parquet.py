from shardkit.format.index import open_parquet as open_parquet  # MOVED
