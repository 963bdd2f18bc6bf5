"""An epoch's batches: their order, reading, decoding, and the framework adapters."""
