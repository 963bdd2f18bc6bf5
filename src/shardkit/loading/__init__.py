"""An epoch's batches. One batch passes through these modules, in this order:

    options     what the user asked for, checked once
    order       the epoch as a shuffled sequence of blocks (arithmetic)
    epoch       which part of it this rank gets at each step (arithmetic)
    weights, weighted_epoch   the same, when records are drawn by weight
    windows     reading those records from the shards
    decoding    crops, pixels and the user's transform, in threads
    loader      counts the steps, so that a run can resume

`feed` joins the first five. The torch and TensorFlow modules are adapters over the same order.
"""
