"""--stratify: the shares hold in every class, and an image never changes its split."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardkit
from shardkit.planning.stratify import allot
from tests.support import inline
from tests.support.sources import jpeg, write_tree

RULE = {"split": "train=0.8,val=0.1,test=0.1", "stratify": True}


def lay_out(source, **sizes):
    write_tree(source, {f"{name}/{n}.jpg": jpeg() for name, k in sizes.items() for n in range(k)})


def counts(dest):
    return {split: Counter(keys.values()) for split, keys in inline.contents(dest).items()}


def test_small_and_uneven_classes_reach_every_split(source, dest):
    lay_out(source, big=40, ten=10, three=3, one=1)
    inline.pack(source, dest, **RULE)
    held_out = {"big": 4, "ten": 1, "three": 1}
    train = {"big": 32, "ten": 8, "three": 1, "one": 1}
    assert counts(dest) == {"train": train, "val": held_out, "test": held_out}
    assert inline.pack(source, dest, **RULE).status == "up_to_date"


def test_classes_of_one_image_train_however_many_there_are(source, dest):
    lay_out(source, **dict.fromkeys("abcdefghijkl", 1))
    inline.pack(source, dest, **RULE)
    assert list(counts(dest)) == ["train"]


def test_an_append_moves_no_image_and_keeps_the_shares(source, dest):
    lay_out(source, a=10, b=4)
    inline.pack(source, dest, **RULE)
    before = inline.contents(dest)
    lay_out(source, a=30, b=20, c=10)
    inline.pack(source, dest, append=True)
    assert all(before[split].keys() <= keys.keys() for split, keys in inline.contents(dest).items())
    assert counts(dest)["val"] == counts(dest)["test"] == {"a": 3, "b": 2, "c": 1}
    assert inline.pack(source, dest).status == "up_to_date"


def test_a_group_stays_whole_across_sources(source, dest):
    def visit(day):
        write_tree(source / day, {f"{'ab'[p % 2]}/p{p}_{day}.jpg": jpeg() for p in range(20)})
        return source / day

    inline.pack(visit("mon"), dest, group_pattern=r"(p\d+)", **RULE)
    inline.pack(visit("tue"), dest, append=True)
    assert counts(dest)["val"] == {"a": 2, "b": 2}
    assert len({key.partition("_")[0] for key in inline.contents(dest)["val"]}) == 2


def test_an_image_with_several_labels_counts_for_its_rarest(source, dest):
    write_tree(source, {f"{n}.jpg": jpeg() for n in range(33)})
    rows = [f"{n}.jpg,common{' rare' * (n < 3)}" for n in range(33)]
    (source / "l.csv").write_text("\n".join(["file,label", *rows]))
    summary = inline.pack(source / "l.csv", dest, multi_label=True, **RULE)
    assert summary.reading["counts"]["val"] == {"common": 4, "rare": 1}
    assert inline.pack(source / "l.csv", dest).status == "up_to_date"


def test_the_sources_own_test_split_stays(source, dest):
    lay_out(source / "train", a=4)
    lay_out(source / "test", a=3)
    inline.pack(source, dest, split="train=0.5,val=0.5", stratify=True)
    assert counts(dest) == {"train": {"a": 2}, "val": {"a": 2}, "test": {"a": 3}}


def test_classes_do_not_all_round_the_same_way(source, dest):
    lay_out(source, **{f"c{n}": 5 for n in range(10)})
    summary = inline.pack(source, dest, split="train=0.7,val=0.3", stratify=True, dry_run=True)
    assert sorted(summary.reading["counts"]["val"].values()) == [1] * 5 + [2] * 5


def test_a_split_that_stays_empty_is_named(source, dest):
    lay_out(source, a=1, b=1)
    assert (
        "too few images or groups to put any in test, val"
        in inline.pack(source, dest, **RULE).warnings[0]
    )


def test_it_needs_shares(source, dest):
    with pytest.raises(shardkit.UsageError, match="goes with --split"):
        inline.pack(source, dest, stratify=True)


@given(st.integers(0, 50), st.lists(st.integers(0, 30), min_size=3, max_size=3))
def test_every_image_is_dealt_once_and_no_split_stays_empty(count, held):
    more = allot(count, np.array(held), {"a": 0.7, "b": 0.25, "c": 0.05})
    assert (more.sum(), more.min() >= 0) == (count, True)
    assert (more + held).min() > 0 or count < held.count(0)
