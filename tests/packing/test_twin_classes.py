"""Sources that spell a class another way, and would add it a second time without a word."""

import pytest

import shardkit
from tests.support import inline
from tests.support.sources import write_tree


@pytest.fixture
def pack(source, dest):
    """Pack a list of new images with these labels, and append from the second call on."""
    lists = []

    def run(cells, extension="csv", **options):
        lists.append(source / f"{len(lists)}.{extension}")
        names = list(write_tree(source, [f"{len(lists)}-{n}.jpg" for n in range(len(cells))]))
        header, gap = ("path,label\n", ",") if extension == "csv" else ("", " ")
        rows = (f"{name}{gap}{cell}\n" for name, cell in zip(names, cells, strict=True))
        lists[-1].write_text(header + "".join(rows))
        return inline.pack(lists[-1], dest, append=len(lists) > 1, **options)

    return run


@pytest.mark.parametrize(
    ("known", "added"),
    [
        ("cat dog", "0 1 -1"),
        ("cat dog", "-1 1"),
        ("cat dog", "0 unknown"),
        ("cat dog fox", "0 1 2 unknown"),
        ("911 beetle golf", "0 1 2"),
    ],
)
def test_label_numbers_are_not_added_to_named_classes(pack, known, added):
    pack(known.split())
    with pytest.raises(shardkit.UsageError, match="labels are numbers"):
        pack(added.split())
    classes = known.split() + added.split()
    assert pack(added.split(), classes=classes).classes == classes


def test_a_name_that_is_a_number_is_added(pack):
    pack(["911", "beetle", "golf"])
    assert pack(["356"]).classes == ["911", "beetle", "golf", "356"]


@pytest.mark.parametrize(
    ("known", "added"),
    [
        (["001", "002"], ["1", "2"]),
        (["01440764", "01443537"], ["1440764", "1443537.0"]),
        (["00", "01", "02", "misc"], ["0", "1", "2"]),
        (["7", "ace"], ["007", "ace"]),
    ],
)
def test_leading_zeros_make_no_second_class(pack, known, added):
    pack(known, classes=known)
    with pytest.raises(shardkit.UsageError, match=f"'{added[0]}'.*'{known[0]}'.*leading zeros"):
        pack(added)
    assert pack(known).classes == known


@pytest.mark.parametrize("word", ["train", "test", "dev"])
def test_a_split_is_not_appended_as_part_of_a_known_label(pack, word):
    pack(["cat train", "dog train", "cat val", "dog val"], "txt")
    with pytest.raises(shardkit.UsageError, match=f"'cat {word}'.*path,label,split"):
        pack([f"cat {word}", f"dog {word}", f"fox {word}"], "txt")


@pytest.mark.parametrize("second", ["train", "dev", "holdout", "query"])
def test_splits_that_stay_in_the_labels_are_pointed_out(pack, second):
    (warning,) = pack(["cat train", "dog train", f"cat {second}", f"dog {second}"], "txt").warnings
    assert "path,label,split" in warning


def test_some_trains_among_vehicles_are_classes(pack):
    assert not pack(["bullet", "bus", "freight car", "freight train"], "txt").warnings
    assert not pack(["bullet train", "tram"], "txt").warnings
