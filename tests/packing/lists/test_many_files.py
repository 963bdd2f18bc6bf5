"""Lists that are too long for one task are read a file at a time, to the same end."""

import pytest

import shardkit
from shardkit.sources import base
from tests.support import inline
from tests.support.sources import class_names, jpeg, write_tree

NAMES = class_names(36)


@pytest.fixture
def too_long(monkeypatch):
    def lower_limits():
        monkeypatch.setattr(base, "PART_IMAGES", 16)
        monkeypatch.setattr(base, "MAX_IMAGES", 25)

    return lower_limits


def write_lists(source, header="path,label,split,weight", row="{0},{0:.3},train,{1}", **others):
    write_tree(source, NAMES)
    for part in range(3):
        rows = [row.format(name, n) for n, name in enumerate(NAMES)][part::3]
        (source / f"{part}.csv").write_text("\n".join([header, *rows]))
    for name, text in others.items():
        (source / f"{name}.csv").write_text(text)
    return source / "*.csv"


def records(dest):
    data = shardkit.open_dataset(dest)
    return data.classes, {(s, r.key): (r.labels, r.image, r.meta) for s in data for r in data[s]}


@pytest.mark.parametrize("multi_label", [False, True])
def test_every_image_has_the_label_split_and_meta_of_one_list(
    multi_label, source, tmp_path, too_long
):
    write_tree(source, ["new.jpg"])
    lists = write_lists(
        source,
        again=f"path,label,split,weight\n{NAMES[0]},cat,train,0\ngone.jpg,cat,train,1",
        empty="path,label\n",
        val="path,label,split,note\nnew.jpg,yak,val,late",
    )
    inline.pack(lists, tmp_path / "whole", multi_label=multi_label)
    too_long()
    assert inline.pack(lists, tmp_path / "parts", multi_label=multi_label).skipped == {"missing": 1}
    assert records(tmp_path / "parts") == records(tmp_path / "whole")
    assert len(list(tmp_path.glob("parts/keys/*"))) > 1
    assert inline.pack(lists, tmp_path / "whole").status == "up_to_date"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"path,label,split,weight\n{NAMES[0]},dog,train,0", "listed twice.*'cat' and 'dog'"),
        ("path,label,weight\nnew.jpg,dog,0", r"differ in the split.*0\.csv.*none in .*odd\.csv"),
        ("path,class,split\nnew.jpg,dog,val", "differ in the label"),
        ("path,label,split,weight\nnew.jpg,dog,val,heavy", "'weight' as int.*row 2 of odd.csv"),
        ("path,label,split\nnew,dog,val", "exact paths"),
    ],
)
def test_files_that_disagree_are_refused(text, message, source, dest, too_long):
    write_tree(source, ["new.jpg"])
    too_long()
    with pytest.raises(shardkit.ShardkitError, match=message):
        inline.pack(write_lists(source, odd=text), dest)
    assert not dest.exists()


def test_a_long_inventory_report_is_read_as_a_large_folder(gcs, source, tmp_path, too_long):
    for name in NAMES:
        gcs.put("bucket", f"photos/{name}", jpeg())
    others = "bucket,name,size\nbucket,elsewhere/1.jpg,5\nbucket,photos/notes.txt,5"
    row = f"bucket,photos/{{0}},{len(jpeg())}"
    report = write_lists(source, "bucket,name,size", row, others=others)
    options = {"image_root": "gs://bucket/photos", "anonymous": True}
    whole = inline.pack(report, tmp_path / "whole", **options)
    too_long()
    assert inline.pack(report, tmp_path / "parts", **options).ignored == whole.ignored != {}
    assert records(tmp_path / "parts") == records(tmp_path / "whole")
    (source / "labelled.csv").write_text("bucket,name,size,label\nbucket,photos/a.jpg,5,cat")
    with pytest.raises(shardkit.UsageError, match="the same columns"):
        inline.pack(report, tmp_path / "mixed", **options)


def test_what_one_file_lacks_counts_only_if_all_do(source, tmp_path, too_long):
    write_tree(source, ["new.jpg"])
    lists = write_lists(source, row="{0},{0:.3},a,{1}", test="path,label,split\nnew.jpg,,b")
    options = {"multi_label": True, "split_map": "a=train,b=test"}
    whole = inline.pack(lists, tmp_path / "whole", **options)
    too_long()
    assert inline.pack(lists, tmp_path / "parts", **options).warnings == whole.warnings
    assert records(tmp_path / "parts") == records(tmp_path / "whole")
    with pytest.raises(shardkit.UsageError, match="--split-map names c"):
        inline.pack(lists, tmp_path / "misspelled", split_map="a=train,c=test")


@pytest.mark.parametrize(
    ("row", "multi_label", "message"),
    [("NA,test", False, "only labels such as 'NA'"), (",train", True, "the labels of train")],
)
def test_labels_that_only_other_files_explain_are_refused(
    row, multi_label, message, source, dest, too_long
):
    write_tree(source, ["new.jpg"])
    lists = write_lists(source, row="{0},{1},train,1", odd=f"path,label,split\nnew.jpg,{row}")
    too_long()
    with pytest.raises(shardkit.UsageError, match=message):
        inline.pack(lists, dest, multi_label=multi_label)
