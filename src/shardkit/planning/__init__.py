"""Deciding what a commit will hold, from tables in memory. Nothing here reads or writes a file.

`stages/plan_steps.py` does the reading and hands the results in. Start with `selection.py`:

    selection.py         the steps in order, and their result
    candidates.py        a source's images in key order, each with a split
    labels.py            class names to label numbers
    label_sets.py        several labels for an image
    stratify.py          --split with the same shares in every class
    class_checks.py      signs that the classes are not what the user meant
    comparison.py        what is new, changed or gone since earlier commits
    tally.py             a part in counts, from whose sum the whole run is decided
    chosen.py            a part's images in their shards, and its key table
    balance.py           the shuffle, the number of shards, and which image goes into which
    parts.py             dividing a large source by the keys' hashes
    witnesses.py         a few rows by which all parts read labels alike
    levelling.py         the balance between parts
    recorded_options.py  the options in force: given, inherited from a dataset, or default
"""
