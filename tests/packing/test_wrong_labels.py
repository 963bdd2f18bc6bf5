"""Everyday sources that could shift a label or drop a class without a word."""

import pytest

import shardkit
from tests.support import inline
from tests.support.sources import jpeg, write_tree


@pytest.fixture
def folder(source, dest):
    def pack(names, given="", **options):
        write_tree(source, names)
        return inline.pack(source / given, dest, **options)

    return pack


@pytest.fixture
def listed(source, dest):
    """Pack a list whose nth row starts with the image n.jpg."""

    def pack(header, rows, more="", name="list.csv", **options):
        write_tree(source, [f"{n}.jpg" for n in range(len(rows))])
        lines = "".join(f"{n}.jpg{row}\n" for n, row in enumerate(rows))
        (source / name).write_text(header + lines + more)
        return inline.pack(source / name, dest, **options)

    return pack


def labels(dest, split="train"):
    return {record.key: record.label for record in shardkit.open_dataset(dest)[split]}


def test_a_stray_folder_never_renumbers_integer_labels(folder, dest):
    names = [f"{name}/1.jpg" for name in ("0", "2", "10", "misc")]
    with pytest.raises(
        shardkit.UsageError, match=r"'misc' \(of misc/1.jpg\).*'10' gets the label 1"
    ):
        folder(names)
    folder(names, classes=["0", "misc", "2", "10"])
    assert labels(dest)["2/1.jpg"] == 2


@pytest.mark.parametrize("cells", [("0", "10", "-1"), ("0", "10", "unknown"), ("2", "2", "-1")])
def test_a_stray_cell_never_renumbers_integer_labels(listed, cells):
    with pytest.raises(shardkit.UsageError, match=rf"'{cells[2]}' \(of 2.jpg\)"):
        listed("path,label\n", [f",{cell}" for cell in cells])


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["0", "1", "unknown"], "'unknown' (of unknown/1.jpg)"),
        (["2", "10", "100000"], "'10' gets the label 0"),
        (["2", "3", "4", "10", "ace", "jack", "king"], "--classes chooses the order"),
        (["0", "1", "640"], "Only 3 of 641 classes have images"),
    ],
)
def test_doubtful_numbering_is_pointed_out(folder, names, warning):
    (given,) = folder([f"{name}/1.jpg" for name in names]).warnings
    assert warning in given


def test_a_split_of_minus_ones_is_unlabelled(listed, dest):
    summary = listed("path,label,split\n", [",0,train", ",1,train", ",-1,test", ",-1,test"])
    assert (summary.classes, summary.warnings) == (["0", "1"], [])
    assert labels(dest) == {"0.jpg": 0, "1.jpg": 1}
    assert labels(dest, "test") == {"2.jpg": None, "3.jpg": None}


@pytest.mark.parametrize(("cells", "last"), [(("0", "1", "2"), ",640"), (("cat", "dog"), ",do")])
def test_a_short_row_with_a_label_of_its_own_is_refused(listed, cells, last):
    rows = [f",{cell},640" for cell in cells] * 10
    with pytest.raises(shardkit.ShardkitError, match=f"fewer cells in row {len(rows) + 2} of"):
        listed("path,label,width\n", [*rows, last])


def test_a_short_row_with_a_usual_label_is_packed_and_named(listed, dest):
    (warning,) = listed("path,label,width\n", [",0,640", ",1,640"] * 10 + [",1"]).warnings
    assert "fewer cells than the header, starting with row 22" in warning
    assert labels(dest)["20.jpg"] == 1


@pytest.mark.parametrize("cells", [["cat", "dog"], ["0", "1"]])
def test_a_row_of_totals_makes_no_class(listed, dest, cells):
    assert listed("path,label\n", [f",{c}" for c in cells], "Total,150\n").classes == cells
    assert inline.skipped(dest) == {"Total": "missing"}


def test_a_class_whose_files_are_missing_keeps_its_label_and_is_named(listed):
    summary = listed("path,label\n", [",ant", ",cat"], "gone.jpg,bee\n")
    assert summary.classes == ["ant", "bee", "cat"]
    assert summary.warnings == ["Skipping left 1 class without a training image: bee."]


def test_a_class_that_only_fails_to_decode_in_training_is_named(folder):
    files = dict.fromkeys(["train/a/1.jpg", "val/a/1.jpg", "val/b/1.jpg"], jpeg())
    summary = folder(files | {"train/b/1.jpg": jpeg()[:200], "train/a/2.jpg": b""})
    assert summary.warnings == ["Skipping left 1 class without a training image: b."]


@pytest.mark.parametrize(("split", "options"), [("train", {}), ("val", {"split_name": "val"})])
def test_a_text_list_of_one_split_keeps_its_labels(listed, dest, split, options):
    listed("", [f" {n} {split}" for n in (0, 2, 10)], name="list.txt", **options)
    assert labels(dest, split) == {"0.jpg": 0, "1.jpg": 2, "2.jpg": 10}


def test_percentages_are_fractions(listed):
    with pytest.raises(shardkit.UsageError, match=r"holds fractions, such as '12\.5%'"):
        listed("path,label\n", [",12.5%", ",50%"])


@pytest.mark.parametrize(("other", "alike"), [("training", 1), ("trian", 1), ("train_extra", 0)])
def test_two_spellings_of_a_split_are_pointed_out(listed, other, alike):
    summary = listed("path,split\n", [",train", f",{other}", ",test", ",val"], labels="none")
    assert [f"train and {other} (in row 3" in w for w in summary.warnings] == [True] * alike


@pytest.mark.parametrize(
    ("names", "choice"),
    [
        (["train2017/1.jpg", "val2017/2.jpg"], None),
        (["train_images/1.jpg", "test_images/2.jpg"], None),
        (["seg_train/cat/1.jpg", "seg_test/cat/2.jpg"], "parent"),
        (["w/train/cat/1.jpg", "w/val/cat/2.jpg"], "parent"),
        (["cat/train/1.jpg", "cat/test/2.jpg", "dog/train/3.jpg"], "top"),
    ],
)
def test_folders_that_look_like_splits_are_pointed_out(folder, names, choice):
    (warning,) = folder(names, labels=choice).warnings
    assert "look like splits" in warning


def test_imagenets_class_names_do_not_look_like_splits(folder):
    assert not folder(["bullet_train/1.jpg", "test_tube/1.jpg", "valley/1.jpg"]).warnings


@pytest.mark.parametrize("given", ["", "*/*.jpg"])
def test_a_link_to_a_folder_that_is_gone_is_named(folder, source, given):
    write_tree(source, ["cat/1.jpg", "fox/1.jpg"])
    (source / "dog").symlink_to(source / "unmounted")
    (warning,) = folder([], given).warnings
    assert "Nothing is behind the link dog." in warning


def test_a_list_beside_unlabelled_images_is_suggested(folder):
    (warning,) = folder({"train/a.jpg": jpeg(), "train/metadata.csv": b"file_name,label"}).warnings
    assert "If train/metadata.csv holds them" in warning


def test_files_that_a_glob_misses_by_letter_case_are_counted(folder):
    summary = folder(["cat/1.jpg", "dog/1.jpg", "dog/2.JPG", "dog/3.png"], "*/*.jpg")
    assert (summary.packed, summary.ignored) == (2, {"another letter case than the glob": 1})


def test_a_negated_set_in_a_glob_keeps_its_letter_case(folder, dest):
    folder(["a/x1.jpg", "a/X2.jpg", "b/y.jpg"], "*/[!X]*.jpg")
    assert labels(dest) == {"a/x1.jpg": 0, "b/y.jpg": 1}


def test_minus_one_stays_a_class_in_an_append(listed, source, dest):
    assert not listed("path,label\n", [",-1", ",1"]).warnings
    write_tree(source, {"new.jpg": jpeg(), "more.csv": b"path,label\nnew.jpg,-1\n"})
    inline.pack(source / "more.csv", dest, append=True, split_name="val")
    assert inline.contents(dest)["val"] == {"new.jpg": "-1"}


def test_an_id_whose_file_is_missing_keeps_its_class(source, dest):
    write_tree(source, {"a.jpg": jpeg(), "c.jpg": jpeg()})
    (source / "ids.csv").write_text("id,label\na,ant\nb,bee\nc,cat\n")
    assert inline.pack(source / "ids.csv", dest).classes == ["ant", "bee", "cat"]


def test_excluding_a_stray_keeps_integer_labels(folder, dest, tmp_path):
    (tmp_path / "drop.txt").write_text("misc/1.jpg\n")
    names = [f"{name}/1.jpg" for name in ("0", "2", "10", "misc")]
    folder(names, exclude=tmp_path / "drop.txt")
    assert labels(dest) == {"0/1.jpg": 0, "2/1.jpg": 2, "10/1.jpg": 10}
    assert folder([], exclude=tmp_path / "drop.txt").status == "up_to_date"


@pytest.mark.parametrize(
    "cells",
    [
        ["0.0", "2.0", "10.0", "unknown"],
        ["0", "1", "-1", "unknown"],
        ["1", "2", "misc", "old"],
    ],
)
def test_strays_are_refused_beside_decimal_points_and_two_classes(listed, cells):
    with pytest.raises(shardkit.UsageError, match="is not an integer from 0 to 99,999"):
        listed("path,label\n", [f",{cell}" for cell in cells])


def test_many_strays_beside_two_classes_are_pointed_out(listed):
    (warning,) = listed("path,label\n", [",0", ",1"] * 5 + [",-1", ",odd", ",bad"]).warnings
    assert "'0' gets the label 1" in warning


def test_a_few_names_that_are_numbers_are_names(folder):
    summary = folder([f"{name}/1.jpg" for name in ("737", "747", "a320", "a330")])
    assert (summary.classes, summary.warnings) == (["737", "747", "a320", "a330"], [])


@pytest.mark.parametrize(
    ("first", "stored"), [(["0", "1", "other"], "1"), (["1.0", "1.5", "other"], "1.0")]
)
def test_a_decimal_point_adds_no_class_in_an_append(listed, source, dest, first, stored):
    listed("path,label\n", [f",{cell}" for cell in first])
    more = b"path,label\na.jpg,1.0\nb.jpg,other\n"
    write_tree(source, {"a.jpg": jpeg(), "b.jpg": jpeg(), "more.csv": more})
    assert inline.pack(source / "more.csv", dest, append=True, split_name="val").classes == first
    assert inline.contents(dest)["val"] == {"a.jpg": stored, "b.jpg": "other"}


def test_an_append_never_shifts_an_integer_past_a_stray(folder, dest):
    folder(["0/1.jpg", "1/1.jpg", "misc/1.jpg"])
    with pytest.raises(shardkit.UsageError, match="new class '2' gets the label 3"):
        folder(["2/1.jpg"], append=True)
    folder([], append=True, classes=["0", "1", "misc", "2"])
    assert labels(dest)["2/1.jpg"] == 3


@pytest.mark.parametrize("other", ["test", "val"])
def test_text_lists_name_their_splits_together(source, dest, other):
    write_tree(source, [f"{n}.jpg" for n in range(4)])
    (source / "a.txt").write_text("0.jpg cat train\n1.jpg hot dog train\n")
    (source / "b.txt").write_text(f"2.jpg cat {other}\n3.jpg hot dog {other}\n")
    inline.pack(source / "*.txt", dest)
    assert inline.contents(dest) == {
        "train": {"0.jpg": "cat", "1.jpg": "hot dog"},
        other: {"2.jpg": "cat", "3.jpg": "hot dog"},
    }


@pytest.mark.parametrize(
    ("cells", "last"),
    [(["0", "1"], "Total"), (["ant", "bee"], "TOTAL:"), (["ant", "bee"], "Summe")],
)
def test_a_row_of_totals_among_ids_makes_no_class(source, dest, cells, last):
    write_tree(source, ["a.jpg", "b.jpg"])
    (source / "ids.csv").write_text(f"id,label\na,{cells[0]}\nb,{cells[1]}\n{last},15\n")
    assert inline.pack(source / "ids.csv", dest).classes == cells


def test_an_excluded_stray_stays_out_of_later_appends(folder, dest, tmp_path):
    (tmp_path / "drop.txt").write_text("misc/1.jpg\nmisc/later.jpg\n")
    folder([f"{name}/1.jpg" for name in ("0", "2", "misc")], exclude=tmp_path / "drop.txt")
    assert folder(["3/1.jpg", "misc/later.jpg"], append=True).classes == ["0", "1", "2", "3"]
    assert labels(dest) == {"0/1.jpg": 0, "2/1.jpg": 2, "3/1.jpg": 3}


def test_an_excluded_minus_one_leaves_the_test_split_unlabelled(listed, dest, tmp_path):
    (tmp_path / "drop.txt").write_text("2.jpg\n")
    rows = [",0,train", ",1,train", ",-1,train", ",-1,test"]
    listed("path,label,split\n", rows, exclude=tmp_path / "drop.txt")
    listed("path,label,split\n", [*rows, ",-1,test"], append=True)
    assert labels(dest) == {"0.jpg": 0, "1.jpg": 1}
    assert labels(dest, "test") == {"3.jpg": None, "4.jpg": None}


def test_a_folder_named_minus_one_is_pointed_out(folder):
    warnings = folder(["train/0/a.jpg", "train/1/a.jpg", "test/-1/a.jpg"]).warnings
    assert [w.startswith("Took -1 to mean no label in test.") for w in warnings] == [True]


def test_minus_one_beside_a_single_class_is_pointed_out(listed):
    warnings = listed("path,label,split\n", [",1,train", ",-1,test"]).warnings
    assert any(w.startswith("Took -1 to mean no label in test.") for w in warnings)


def test_labels_that_end_in_a_number_need_a_table_beside_ids(source, dest):
    write_tree(source, ["007.jpg", "008.jpg"])
    (source / "cars.txt").write_text("007 Van 2012\n008 Pickup Truck 2009\n")
    with pytest.raises(shardkit.UsageError, match="If the id is '007', save the list as a CSV"):
        inline.pack(source / "cars.txt", dest)
    (source / "cars.csv").write_text("id,label\n007,Van 2012\n008,Pickup Truck 2009\n")
    assert inline.pack(source / "cars.csv", dest).classes == ["Pickup Truck 2009", "Van 2012"]


@pytest.mark.parametrize("first", [["2.0", "V6"], ["0.0", "1.0", "2.0", "V6"]])
def test_a_later_fraction_does_not_divide_a_class(listed, source, dest, first):
    listed("path,label\n", [f",{cell}" for cell in first])
    more = b"path,label\na.jpg,2.0\nb.jpg,1.6\nc.jpg,V6\n"
    write_tree(source, {"a.jpg": jpeg(), "b.jpg": jpeg(), "c.jpg": jpeg(), "more.csv": more})
    assert len(inline.pack(source / "more.csv", dest, append=True).classes) == len(first) + 1
    assert labels(dest)["a.jpg"] == labels(dest)[f"{first.index('2.0')}.jpg"]


@pytest.mark.parametrize("third", ["bus", "freight train val"])
def test_a_list_of_freight_trains_names_no_split(source, dest, third):
    write_tree(source, ["a.jpg", "b.jpg", "c.jpg"])
    for name, rest in zip("abc", ["freight train", "bus val", third], strict=True):
        (source / f"{name}.txt").write_text(f"{name}.jpg {rest}\n")
    assert inline.pack(source / "*.txt", dest).classes == ["bus", "freight train"]


def test_one_line_without_its_split_is_named(listed):
    with pytest.raises(shardkit.ShardkitError, match=r"but row 7 of list\.txt does not"):
        listed("", [" cat train", " cat test"] * 3 + [" cat"], name="list.txt")


def test_a_no_break_space_divides_a_line(listed, dest):
    listed("", [" cat train", "\xa0dog train", " dog\xa0test"], name="list.txt")
    assert inline.contents(dest) == {
        "train": {"0.jpg": "cat", "1.jpg": "dog"},
        "test": {"2.jpg": "dog"},
    }


def test_excluded_strays_do_not_excuse_another(folder, tmp_path):
    (tmp_path / "drop.txt").write_text("junk/1.jpg\ntmp/1.jpg\n")
    names = [f"{name}/1.jpg" for name in ("0", "2", "10", "misc", "junk", "tmp")]
    with pytest.raises(shardkit.UsageError, match="The label 'misc'"):
        folder(names, exclude=tmp_path / "drop.txt")
