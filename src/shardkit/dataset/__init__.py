"""Datasets, their splits, and views of them that copy no image.

    splits          what users call: Dataset, Split, open_dataset, mix
    contents        what a Split holds, and the plain case: a stored split
    views           contents made of other contents: selected, relabelled, updated
    mixing          several contents as one
    choosing        which records `select` and `fold` mean, and what `weights` gives each
    updates         which records the rows of `updated` name, and the view that changes them
    update_values   the labels, groups and meta that those rows give
    source          any of them as the source of a pack

Opening a dataset loads only `splits`, and so neither NumPy nor Arrow.
"""
