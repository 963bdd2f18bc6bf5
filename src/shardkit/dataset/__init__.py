"""Dataset and Split, over one snapshot of the manifest."""
