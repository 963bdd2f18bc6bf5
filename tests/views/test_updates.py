"""Labels and meta changed by key."""

from contextlib import nullcontext

import pytest

import shardkit
from shardkit import UsageError
from tests.support import inline
from tests.views.conftest import names, pack_rows


@pytest.fixture
def fixes(tmp_path):
    def write(text, name="fixes.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_only_the_filled_cells_change(pets, fixes, caplog):
    rows = "key,Label,AGE,ok\np1.jpg,owl,,true\np12.jpg,,7,\np1.jpg,owl,99,\np13.jpg,fox,,\n"
    view = pets.updated(fixes(rows))
    assert names(view) == names(pets) | {"p1.jpg": ["owl"], "p13.jpg": ["fox"]}
    assert view.classes == [*pets.classes, "fox"] and "adds 1 class: fox" in caplog.text
    changed = {"p1.jpg": {"age": 99, "city": "town 1", "ok": True}, "p12.jpg": {"age": 7}}
    assert {r.key: r.meta for r in view} == {r.key: r.meta for r in pets} | changed
    assert pets.get("p1.jpg").label == 0


def test_a_table_given_back_changes_nothing(pets, farm, tags):
    shaped = pets.updated([{"key": "p1.jpg", "meta/width": 5}, {"key": "p2.jpg", "j": {"a": [1]}}])
    assert shaped.get("p2.jpg").meta["j"] == {"a": [1]}
    for split in (shaped, farm, tags):
        view = split.updated(split.table())
        assert list(view) == list(split) and view.table() == split.table()


def test_label_numbers_lists_and_groups(pets, farm, tags, fixes):
    assert pets.updated(fixes("key,label\np1.jpg,2.0\n")).get("p1.jpg").label == 2
    view = farm.updated(fixes('key,box,group\nf1.jpg,"[4, 5]",new\n'))
    assert view.get("f1.jpg").meta["box"] == [4, 5]
    assert view.select(["f1.jpg"]).table()["group"].to_pylist() == ["new"]
    view = tags.updated(fixes("key,labels\nt0.jpg,sea|ant\nt1.jpg,[]\nt3.jpg,sun\n"))
    assert names(view) == names(tags) | {"t0.jpg": ["ant", "sea"], "t1.jpg": [], "t3.jpg": ["sun"]}


@pytest.mark.parametrize("cell", ["[0,0,1]", "[true,false,true]", "1|0|0", "[0.0,1.0,1.0]"])
def test_a_vector_of_zeros_and_ones_is_not_taken_for_label_numbers(tags, fixes, cell):
    with pytest.raises(UsageError, match="a yes or no for each class"):
        tags.updated(fixes(f'key,labels\nt0.jpg,"{cell}"\n'))
    assert tags.updated(fixes('key,labels\nt1.jpg,"[0,1]"\n')).get("t1.jpg").labels == [0, 1]


def test_a_group_that_pandas_wrote_as_a_float_is_the_same_group(farm, fixes):
    view = farm.updated(fixes("key,group\nf1.jpg,7.0\nf2.jpg,7\n"))
    assert view.select(["f1.jpg", "f2.jpg"]).table()["group"].to_pylist() == ["7", "7"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("key,label\np1.jpg,cat\np65.jpg,cat\n", r"key p65\.jpg, from row 3 of fixes\.csv"),
        ("key,label\np1.jpg,cat\np1.jpg,dog\n", r"p1\.jpg has one label in row 2 .* in row 3"),
        ("key,split,label\np1.jpg,val,cat\n", "cannot move it"),
        ("key,label\np1.jpg,Dog\n", "'Dog' in row 2 of fixes.csv is almost the class 'dog'"),
        ("key,label\np1.jpg,NA\n", "'NA' in row 2 of fixes.csv may stand for an empty cell"),
        ("key,label\np1.jpg,3\n", "not one from 0 to 2"),
        ("key,label\np1.jpg,cat|dog\n", "is a list"),
        ("key,label,class\np1.jpg,cat,dog\n", "both 'label' and 'class'"),
        ("key,age\np1.jpg,old\n", "age is int, and in fixes.csv it is string"),
        ("key,width\np1.jpg,5\n", "name the column meta/width"),
        ("p1.jpg,dog\np2.jpg,dog\n", "needs a header"),
    ],
)
def test_a_bad_row_is_named(pets, fixes, rows, message):
    with pytest.raises(UsageError, match=message):
        pets.updated(fixes(rows))


def test_a_number_that_is_also_a_name_is_not_guessed(tmp_path):
    rows = [{"path": f"{n}.jpg", "label": name} for n, name in enumerate("123")]
    train = shardkit.open_dataset(pack_rows(tmp_path, rows, classes=list("123")))["train"]
    with pytest.raises(UsageError, match="could be the class '2', or label number 2, which is '3'"):
        train.updated({"key": ["0.jpg"], "label": [2]})
    for column, label in (("class", 1), ("label_index", 2)):
        assert train.updated({"key": ["0.jpg"], column: [2]}).get("0.jpg").label == label


@pytest.mark.parametrize(
    ("title", "value", "stops"),
    [
        ("animal", "dog", True),
        ("new_label", "2", True),
        ("species", "fox", True),
        ("by", "Al", False),
    ],
)
def test_labels_under_another_title_are_not_taken_as_meta_silently(pets, title, value, stops):
    changes = {"key": ["p1.jpg"], title: [value]}
    with pytest.raises(UsageError, match=f"{title!r} .* could hold") if stops else nullcontext():
        assert names(pets.updated(changes)) == names(pets)
    assert names(pets.updated({"key": ["p1.jpg"], f"meta/{title}": [value]})) == names(pets)
    both = pets.updated(changes | {"label": ["owl"]}).get("p1.jpg")
    assert both.label == 2 and str(both.meta[title]) == value


def test_the_ids_and_the_title_of_the_packed_list_serve_for_fixes(tmp_path, fixes):
    rows = [{"path": name, "label": "pug"} for name in ("a.jpg", "b.jpg", "b.jpeg", "c.d.jpg")]
    source, new = pack_rows(tmp_path, rows), tmp_path / "new"
    inline.pack(source, new, update=fixes("id,breed\na,husky\nc.d,pugg\n"), label_column="breed")
    assert names(shardkit.open_dataset(new)["train"]) == {
        "a.jpg": ["husky"],
        "c.d.jpg": ["pugg"],
        "b.jpg": ["pug"],
        "b.jpeg": ["pug"],
    }
    with pytest.raises(UsageError, match="The id b fits several keys"):
        shardkit.open_dataset(source)["train"].updated({"id": ["b"], "label": ["husky"]})


def test_a_new_class_near_an_old_one_is_pointed_out(pets, caplog):
    pets.updated({"key": ["p1.jpg"], "label": ["dogg"]})
    assert "adds 1 class: dogg. Did you mean dog?" in caplog.text
