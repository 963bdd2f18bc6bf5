"""Deciding what a commit will hold, from tables in memory. Nothing here reads or writes a file.

`stages/plan.py` does the reading and hands the results in. `selection.py` is the place to start:

    selection.py         the steps in order, and their result
    candidates.py        a source's images in key order, each with a split
    labels.py            class names to label numbers
    label_sets.py        several labels for an image
    stratify.py          --split with the same shares in every class
    class_checks.py      signs that the classes are not what the user meant
    comparison.py        what is new, changed or gone since earlier commits
    balance.py           the shuffle, and which image goes into which shard
    recorded_options.py  the options in force: given, inherited from a dataset, or default
"""
