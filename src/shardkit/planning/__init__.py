"""From a source's rows to labels, splits, order and balance."""
