"""Lists that a spreadsheet, a script or `cat` has bent, and that could be read wrongly."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardkit.errors import ShardkitError, UsageError
from tests.support.sources import write_tree

ROWS = "cat/1.jpg,a\ncat/2.jpg,b\n"
LABELS = {"cat/1.jpg": "a", "cat/2.jpg": "b"}


def parquet(names, *columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(list(columns), names=names), buffer)
    return buffer.getvalue()


def test_ids_that_several_folders_hold_get_no_guess_at_the_root(read, images):
    write_tree(images, {"test/7.jpg": b"x", "train set/7.png": b"x"})
    with pytest.raises(UsageError, match=r"Several folders.*/train set'.*/test$"):
        read("id,label\n7,a\n")


@pytest.mark.parametrize("cell", ['"1,000"', "1.000", "4.00638E+12"])
def test_a_grouped_or_rounded_number_never_joins_another_class(read, cell):
    with pytest.raises(UsageError, match=r"row 3 .*grouped or rounded"):
        read(f"path,label\ncat/1.jpg,1\ncat/2.jpg,{cell}\n")


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#VALUE!", "\\N", "NaN", "<NA>"])
def test_the_mark_of_a_gap_is_neither_a_class_nor_a_split(read, cell):
    found = read(f"path,label,split\ncat/1.jpg,a,train\ncat/2.jpg,{cell},{cell}\n")
    row = found.rows["cat/2.jpg"]
    assert (row["label"], row["split"], row["reason"]) == (None, "train", "no_label")


@pytest.mark.parametrize("cell", ["NULL", "NA", "nan", "None"])
def test_a_word_that_may_mean_a_gap_is_a_class_with_a_warning(read, cell):
    found = read(f"path,label\ncat/1.jpg,a\ncat/2.jpg,{cell}\n")
    assert found.rows["cat/2.jpg"]["label"] == cell
    assert f"{cell!r} in row 3" in found.warnings[0]


@pytest.mark.parametrize("in_file", [False, True])
def test_a_label_that_the_classes_list_is_taken_as_written(read, tmp_path, in_file):
    (file := tmp_path / "classes.txt").write_text("1.0\n1.5\nNaN\n")
    classes = file if in_file else file.read_text().split()
    found = read("path,label\ncat/1.jpg,1.0\ncat/2.jpg,NaN\n", classes=classes)
    assert (list(found.column("label").values()), found.warnings) == (["1.0", "NaN"], [])


@pytest.mark.parametrize("first", ["dog/3,a", "dog/4.pgm,c"])
def test_an_odd_first_row_is_not_taken_for_a_header(read, first):
    labels = read(f"{first}\n{ROWS}").column("label")
    assert len(labels) == 3
    assert labels.items() > LABELS.items()


@pytest.mark.parametrize(
    "text",
    [
        "Labels from 1.jpg to 2.jpg\npath,label\n" + ROWS,
        "path,label\ncat/1.jpg,a\n\ufeffPath,Label\ncat/2.jpg,b\n",
    ],
)
def test_a_title_that_names_a_file_or_a_header_saved_otherwise_changes_nothing(read, text):
    assert read(text).column("label") == LABELS


def test_joined_exports_whose_columns_differ_are_refused(read):
    with pytest.raises(ShardkitError, match=r"second header.*row 3"):
        read("path,label,colour\ncat/1.jpg,a,red\npath,colour,label\ncat/2.jpg,blue,b\n")


@pytest.mark.parametrize("text", ["0,1,2\n1,0,cat/1.jpg\n", "cat,dog,path\ndog,cat,cat/1.jpg\n"])
def test_values_that_are_also_column_names_make_no_header(read, text):
    assert list(read(text).rows) == ["cat/1.jpg"]


def test_two_stray_quotes_swallow_no_rows(read):
    text = 'path,label,note\ncat/1.jpg,a,"big\ncat/2.jpg,b,5"\n'
    with pytest.raises(ShardkitError, match=r"Row 2 .*quote"):
        read(text)
    assert read(text.replace(",", "\t"), "list.tsv").column("label") == LABELS
    poem = read('path,label,note\ncat/1.jpg,a,"one\ntwo, three, four"\n')
    assert poem.rows["cat/1.jpg"]["meta/note"] == "one\ntwo, three, four"


@pytest.mark.parametrize(
    ("text", "labels", "splits"),
    [
        (
            'file label split\ncat/1.jpg "a b" train\ncat/2.jpg c val',
            ["a b", "c"],
            ["train", "val"],
        ),
        ("cat/1.jpg train\ncat/2.jpg test", [None, None], ["train", "test"]),
        ("cat/1.jpg toy train\ncat/2.jpg train", ["toy train", "train"], [None, None]),
    ],
)
def test_a_split_at_the_end_of_a_line_is_no_part_of_the_label(read, text, labels, splits):
    found = read(text, "list.txt")
    assert list(found.column("label").values()) == labels
    assert list(found.column("split").values()) == splits


@pytest.mark.parametrize("name", ["set", "fold"])
def test_a_column_of_splits_that_was_not_followed_is_pointed_out(read, name):
    text = f"path,label,{name}\ncat/1.jpg,a,train\ncat/2.jpg,a,dev\n"
    assert f"column {name!r} says dev, train" in read(text).warnings[0]
    assert not read(text, split_column="none").warnings


def test_no_column_hides_another_of_its_name(read):
    twice = parquet(["path", "label", "label"], ["cat/1.jpg"], ["a"], ["b"])
    for content, name in ((twice, "list.parquet"), ("path,meta/x,x\ncat/1.jpg,1,2\n", "list.csv")):
        with pytest.raises(ShardkitError, match="two columns"):
            read(content, name)


def test_a_time_that_python_cannot_hold_is_refused_with_the_way_on(read):
    far = parquet(["path", "taken"], ["cat/1.jpg"], pa.array([2**62], pa.timestamp("us")))
    with pytest.raises(ShardkitError, match=r"'taken'.*--meta-columns"):
        read(far, "list.parquet")
    assert len(read(far, "list.parquet", meta_columns="none").rows) == 1


def test_whole_numbers_that_pandas_wrote_as_floats_append_to_an_integer_column(read):
    found = read("path,age\ncat/1.jpg,3.0\ncat/2.jpg,\n", known_meta={"age": "int"})
    assert list(found.column("meta/age").values()) == [3, None]


@pytest.mark.parametrize("gap", ["NA", "#N/A"])
def test_a_gap_among_yes_and_no_makes_no_splits_of_them(read, gap):
    text = f"path,is_valid\ncat/1.jpg,True\ncat/2.jpg,False\ndog/3.jpg,{gap}\n"
    splits = read(text, split_column="is_valid").column("split")
    assert list(splits.values()) == ["val", "train", "train"]


@pytest.mark.parametrize("before", [{}, {"set": "one"}])
def test_a_split_is_found_in_a_field_that_only_the_last_rows_have(read, before):
    rows = [{"path": "cat/1.jpg", "dataItemResourceLabels": before}] * 1000
    held_out = {"aiplatform.googleapis.com/ml_use": "test"}
    rows.append({"path": "dog/3.jpg", "dataItemResourceLabels": before | held_out})
    found = read("\n".join(map(json.dumps, rows)), "list.jsonl")
    assert found.column("split") == {"cat/1.jpg": "train", "dog/3.jpg": "test"}


@pytest.mark.parametrize("printed", [json.dumps, repr])
def test_labels_in_a_printed_list_keep_their_characters(read, printed):
    names = ["caf\u00e9", "\u732b", "\U0001f408", 'it\'s "x"', "a\\b", "it's\xa0so"]
    found = read(f"path\tlabel\ncat/1.jpg\t{printed(names)}\n", "list.tsv", multi_label=True)
    assert found.rows["cat/1.jpg"]["labels"] == sorted(names)


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ("[np.int64(2), np.int64(10)]", ["10", "2"]),
        ("[np.str_('a (b)'), np.str_('c')]", ["a (b)", "c"]),
        ("[np.float32(0.0), np.float32(0.0), np.float32(1.0)]", ["2"]),
        ("{np.int64(2), np.int64(10)}", ["10", "2"]),
        ("[ 2. 10.]", ["10", "2"]),
    ],
)
def test_how_numpy_prints_a_label_is_no_part_of_it(read, cell, labels):
    found = read(f"path\tlabel\ncat/1.jpg\t{cell}\n", "list.tsv", multi_label=True)
    assert found.rows["cat/1.jpg"]["labels"] == labels


@pytest.mark.parametrize("given", ["1..2", "1,2"])
def test_several_columns_are_not_the_one_that_their_names_spell(read, given):
    found = read("path,1,2,12\ncat/1.jpg,1,0,0\ncat/2.jpg,0,1,0\n", label_column=given)
    assert list(found.column("label").values()) == ["1", "2"]


@pytest.mark.parametrize(
    "cell",
    [
        "tensor([1, 2])",
        "array(['a', 'b'], dtype=object)",
        "frozenset({'a'})",
        "set()",
        "[np.True_, np.False_]",
        "['a' 'b' ... 'y' 'z']",
        "[0, 0, 1, ..., 0, 0, 0]",
    ],
)
def test_a_printed_object_makes_no_classes(read, cell):
    with pytest.raises(ShardkitError, match=r"row 2 of list\.tsv are what Python prints"):
        read(f"path\tlabel\ncat/1.jpg\t{cell}\n", "list.tsv", multi_label=True)


def test_a_quoted_label_may_hold_any_sign(read):
    names = [":)", '12": vinyl', "wait ... what"]
    found = read(json.dumps({"path": "cat/1.jpg", "labels": names}), "l.jsonl", multi_label=True)
    assert found.rows["cat/1.jpg"]["labels"] == sorted(names)


def test_a_nested_yes_or_no_names_the_splits_that_a_column_would(read):
    rows = [{"path": f"cat/{n}.jpg", "info": {"is_valid": n == 1}} for n in (1, 2)]
    found = read("\n".join(map(json.dumps, rows)), "list.jsonl", split_column="info.is_valid")
    assert list(found.column("split").values()) == ["val", "train"]
