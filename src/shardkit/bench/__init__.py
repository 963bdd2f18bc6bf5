"""`shardkit bench`: how much faster would training be fed from shards than from raw files?

run             `benchmark`: which races are held, and how the time is shared
cases           the user's settings, and what one race compares
sample          the images that are read, as raw files and as a split
raw_files       where a dataset's raw files are
trials          one timed, checked pass, by any Reader; `eviction` makes it cold
with_python, with_torch, with_tensorflow
                the Readers; `own_process` keeps each framework apart
race            tune both sides, then let them take turns
resizing        what `pack --resize` would add
results         figures from trials, and who won
accelerators    from those figures, how long accelerators would idle
findings, tables, report
                the sentences, the rows and the files
"""
