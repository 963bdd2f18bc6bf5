"""A finished dataset is up to date only if the command would give its content."""

import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardkit
from shardkit import images
from tests.support import inline
from tests.support.sources import class_names, jpeg, snapshot, write_tree

LIST = "path,label,score,who\n1.jpg,1,0.5,p1\n2.jpg,2,,p2\n"


@pytest.fixture
def listed(source):
    write_tree(source, ["1.jpg", "2.jpg", "3.jpg"])
    (source / "list.csv").write_text(LIST)
    return source / "list.csv"


def refusal(source, dest, **options):
    before = snapshot(dest)
    with pytest.raises(shardkit.ShardkitError, match="holds a finished dataset") as caught:
        inline.pack(source, dest, **options)
    assert snapshot(dest) == before
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "options", "difference"),
    [
        (LIST.replace("0.5", "0.6"), {}, "1 with another value in the meta column score (1.jpg)"),
        (LIST.replace(",,", ",2,"), {}, "1 with another value in the meta column score (2.jpg)"),
        (LIST.replace("who", "by"), {}, "2 with the new meta column by (1.jpg, 2.jpg)"),
        (LIST, {"meta_columns": "score"}, "2 without the stored meta column who (1.jpg, 2.jpg)"),
        (LIST, {"meta_columns": "none"}, "1 without the stored meta column score (1.jpg)"),
        (LIST, {"group_pattern": "(.)"}, "2 in another group (1.jpg, 2.jpg)"),
        (LIST, {"classes": ["0", "1", "2", "3"]}, "1 class that it lacks (3)"),
        (LIST.replace("g,2", "g,02"), {}, "1 class that it lacks (02)"),
    ],
)
def test_other_meta_groups_and_classes_are_named(listed, dest, text, options, difference):
    inline.pack(listed, dest)
    listed.write_text(text)
    message = refusal(listed, dest, **options)
    assert difference in message
    assert "Pack into a new folder" in message


def test_another_value_in_the_group_column_is_named(listed, dest):
    inline.pack(listed, dest, group_column="who", meta_columns="none")
    assert inline.pack(listed, dest).status == "up_to_date"
    listed.write_text(LIST.replace("p2", "p1"))
    assert "1 in another group (2.jpg)" in refusal(listed, dest)


def test_the_same_values_in_another_order_are_up_to_date(listed, source, dest):
    nan = float("nan")
    table = pa.table({"path": ["1.jpg", "2.jpg"], "a": [nan, 0.1], "b": [[nan, 1.0], None]})
    pq.write_table(table, source / "list.parquet")
    inline.pack(source / "list.parquet", dest)
    pq.write_table(table.take([1, 0]).select([2, 1, 0]), source / "list.parquet")
    assert inline.pack(source / "list.parquet", dest).status == "up_to_date"


def test_an_append_says_what_it_leaves_as_stored(listed, dest):
    inline.pack(listed, dest)
    listed.write_text(LIST.replace("0.5", "0.6") + "3.jpg,1,0.7,p3\n")
    summary = inline.pack(listed, dest, append=True)
    assert summary.packed == 1
    assert "1 with another value in the meta column score (1.jpg)" in summary.warnings[0]
    assert shardkit.open_dataset(dest)["train"].get("1.jpg").meta["score"] == 0.5
    summary = inline.pack(listed, dest, append=True, classes=["0", "1", "2", "3"])
    assert "--classes was not recorded" in summary.warnings[-1]


def test_exclusions_must_be_those_of_the_dataset(source, dest, tmp_path):
    write_tree(source, class_names(6))
    (drop := tmp_path / "drop").write_text("cat/0.jpg")
    inline.pack(source, dest, exclude=drop)
    assert inline.pack(source, dest, exclude=drop).warnings == []
    drop.write_text("cat/0.jpg\ndog/1.jpg")
    message = refusal(source, dest, exclude=drop)
    assert "1 stored, but named by --exclude (dog/1.jpg)" in message
    assert f"shardkit pack {dest} NEW --exclude {drop}" in message
    drop.write_text("")
    assert "1 excluded, but not by this --exclude (cat/0.jpg)" in refusal(
        source, dest, exclude=drop
    )


@pytest.mark.parametrize("key", ["cat/typo.jpg", "cat/late.jpg"])
def test_an_exclusion_that_changes_nothing_is_not_passed_over(source, dest, tmp_path, key):
    write_tree(source, class_names(3))
    inline.pack(source, dest)
    write_tree(source, ["cat/late.jpg"] if "late" in key else [])
    (drop := tmp_path / "drop").write_text(key)
    summary = inline.pack(source, dest, exclude=drop)
    assert summary.status == "up_to_date"
    assert "--exclude was not recorded" in summary.warnings[-1]


def test_a_skipped_file_that_was_mended_at_the_same_size_is_noticed(source, dest, tmp_path):
    write_tree(source, {"a/1.jpg": jpeg(), "b/bad.jpg": bytes(len(jpeg(1)))})
    os.utime(source / "b/bad.jpg", (1, 1))
    inline.pack(source, dest)
    shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    assert inline.pack(tmp_path / "copy", dest).status == "up_to_date"
    write_tree(source, {"b/bad.jpg": jpeg(1)})
    message = refusal(source, dest)
    assert "1 skipped before and usable now (b/bad.jpg)" in message
    assert "--append" in message


def test_an_image_that_only_an_older_version_skipped_is_noticed(source, dest, monkeypatch):
    write_tree(source, {"a/1.jpg": jpeg(), "b/2.jpg": b"unknown"})
    inline.pack(source, dest)
    newer, verdict = (
        images.codec_versions() | {"new": "1"},
        images.judge(jpeg(), images.ImageRules()),
    )
    monkeypatch.setattr(images, "codec_versions", lambda: newer)
    assert inline.pack(source, dest).status == "up_to_date"
    monkeypatch.setattr(images, "judge", lambda *_: verdict)
    assert "1 skipped before and usable now (b/2.jpg)" in refusal(source, dest)


def test_a_repack_can_drop_all_meta(listed, dest, tmp_path):
    inline.pack(listed, dest)
    assert inline.pack(dest, new := tmp_path / "new", meta_columns="none").meta == {}
    assert [record.meta for record in shardkit.open_dataset(new)["train"]] == [{}, {}]
    assert inline.pack(dest, new).status == "up_to_date"
    assert "2 with the new meta column who" in refusal(dest, new, meta_columns="who")
