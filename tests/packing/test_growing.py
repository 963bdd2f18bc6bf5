"""Running again, appending and repacking."""

import os
import random
import shutil

import pytest

import shardkit
from shardkit.commit.protocol import CommitProtocol
from shardkit.planning import comparison, recorded_options
from shardkit.stages.commit import commit
from shardkit.stages.write import write_shard, write_tasks
from tests.support import inline
from tests.support.sources import class_names, flip_bit, jpeg, snapshot, write_tree


@pytest.fixture
def files(source, dest):
    files = write_tree(source, class_names(12))
    inline.pack(source, dest, num_shards=2)
    return files


def test_the_same_command_is_up_to_date(source, dest, files):
    before = snapshot(dest)
    assert inline.pack(source, dest, num_shards=2).status == "up_to_date"
    assert inline.pack(source, dest, append=True).status == "up_to_date"
    assert snapshot(dest) == before


def test_a_copy_of_the_source_is_the_same_source(source, dest, files, tmp_path):
    shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    assert inline.pack(tmp_path / "copy", dest).status == "up_to_date"


def test_a_source_that_differs_is_described_and_nothing_changes(source, dest, files):
    before = snapshot(dest)
    write_tree(source, {"cat/new.jpg": jpeg()})
    flip_bit(source / "dog/1.jpg", -20)
    (source / "owl/2.jpg").unlink()
    expected = r"1 new \(cat/new.jpg\); 1 changed \(dog/1.jpg\); 1 gone \(owl/2.jpg\)"
    with pytest.raises(shardkit.ShardkitError, match=expected):
        inline.pack(source, dest)
    assert snapshot(dest) == before


@pytest.mark.parametrize(
    "options", [{"resize": 8}, {"seed": 1}, {"num_shards": 3}, {"resize": 8, "append": True}]
)
def test_options_that_ask_for_another_dataset_are_refused(source, dest, files, options):
    with pytest.raises(shardkit.UsageError, match="The dataset was packed with"):
        inline.pack(source, dest, **options)


def test_append_keeps_old_shards_labels_readers_and_versions(source, dest, files):
    old, reader = snapshot(dest, "train-*"), shardkit.open_dataset(dest)
    write_tree(source, ["ant/1.jpg", "cat/new.jpg", "bee/1.jpg"])
    summary = inline.pack(source, dest, append=True)
    assert (summary.packed, summary.known, summary.version) == (3, 12, 2)
    assert summary.classes == ["cat", "dog", "owl", "ant", "bee"]
    assert old.items() < snapshot(dest, "train-*").items()
    assert all(key.startswith(name) for key, name in inline.contents(dest)["train"].items())
    first = shardkit.open_dataset(dest, version=1)
    assert list(first["train"]) == list(reader["train"])
    assert (len(first["train"]), first.classes) == (12, ["cat", "dog", "owl"])
    assert first["train"].get("ant/1.jpg") is None
    assert shardkit.open_dataset(dest)["train"].get("ant/1.jpg").label == 3


def test_append_takes_shape_split_rule_and_exclusions_from_the_manifest(source, dest, tmp_path):
    write_tree(source, class_names(20))
    (tmp_path / "drop.txt").write_text("cat/0.jpg\r\n\r\ncat/39.jpg\r\n")
    options = {"resize": 8, "split": "train=0.5,val=0.5", "exclude": tmp_path / "drop.txt"}
    assert inline.pack(source, dest, **options).skipped == {"excluded": 1}
    write_tree(source, class_names(40)[20:])
    inline.pack(source, tmp_path / "at-once", **options)
    (tmp_path / "drop.txt").unlink()
    inline.pack(source, dest, append=True)
    assert inline.contents(dest) == inline.contents(tmp_path / "at-once")
    assert inline.skipped(dest) == {"cat/0.jpg": "excluded", "cat/39.jpg": "excluded"}
    assert {r.height for split in shardkit.open_dataset(dest).values() for r in split} == {8}
    assert inline.pack(source, dest).status == "up_to_date"


def test_another_source_can_bring_another_split_with_the_same_keys(source, dest, files, tmp_path):
    write_tree(tmp_path / "val", {"cat/0.jpg": jpeg(7)})
    with pytest.raises(shardkit.UsageError, match="--split-name val"):
        inline.pack(tmp_path / "val", dest, append=True)
    inline.pack(tmp_path / "val", dest, append=True, split_name="val")
    data = shardkit.open_dataset(dest)
    assert data["val"].get("cat/0.jpg").image == jpeg(7)
    assert data["train"].get("cat/0.jpg").image == files["cat/0.jpg"]
    assert inline.pack(source, dest).status == "up_to_date"


def test_a_known_key_with_another_file_stops_the_append(source, dest, files):
    flip_bit(source / "cat/0.jpg", -20)
    write_tree(source, ["cat/new.jpg"])
    with pytest.raises(shardkit.ShardkitError, match=r"cat/0.jpg.*--image-root.*--keep-stored"):
        inline.pack(source, dest, append=True)
    summary = inline.pack(source, dest, append=True, keep_stored=True)
    assert (summary.packed, len(summary.warnings)) == (1, 1)
    assert shardkit.open_dataset(dest)["train"].get("cat/0.jpg").image == files["cat/0.jpg"]


@pytest.mark.parametrize("options", [{"label_pattern": "(.)/"}, {"split_name": "val"}])
def test_a_known_file_with_another_label_or_split_stops_the_append(source, dest, files, options):
    with pytest.raises(shardkit.ShardkitError, match="12 keys"):
        inline.pack(source, dest, append=True, **options)


def test_unlabelled_images_never_join_a_labelled_split(source, dest, files):
    write_tree(source, ["emu/1.jpg"])
    with pytest.raises(shardkit.UsageError, match="has labels and the new images have none"):
        inline.pack(source / "emu", dest, append=True, image_root=source)
    inline.pack(source / "emu", dest, append=True, image_root=source, labels="parent")
    assert inline.contents(dest)["train"]["emu/1.jpg"] == "emu"


def test_appended_integer_labels_are_themselves(source, dest):
    write_tree(source, ["0/a.jpg", "2/a.jpg"])
    inline.pack(source, dest)
    write_tree(source, ["1/a.jpg", "5/a.jpg"])
    inline.pack(source, dest, append=True)
    assert all(r.label == int(r.key[0]) for r in shardkit.open_dataset(dest)["train"])


def test_skipped_images_are_retried_and_repeats_do_not_count(source, dest):
    write_tree(source, {"a/1.jpg": jpeg(), "b/bad.jpg": b"", "b/mended.jpg": b""})
    inline.pack(source, dest)
    assert inline.pack(source, dest, append=True, max_skipped=0).status == "up_to_date"
    assert shardkit.open_dataset(dest).version == 1
    assert inline.work_files(snapshot(dest)) == []
    write_tree(source, {"b/mended.jpg": jpeg(1)})
    summary = inline.pack(source, dest, append=True, max_skipped=0)
    assert (summary.packed, summary.skipped, summary.found) == (1, {}, 3)
    assert inline.skipped(dest) == {"b/bad.jpg": "empty"}
    assert shardkit.info(dest)["left_out"] == {"empty": 1}


def test_resume_neither_lists_nor_rewrites(source, dest, tmp_path):
    write_tree(source, class_names(12))
    inline.pack(source, tmp_path / "unbroken", num_shards=3)
    write_shard(write_tasks(inline.planned(source, dest, num_shards=3))[0])
    (done,) = (path.stat().st_ino for path in dest.glob(".shardkit/*/attempts/*.tfrecord"))
    write_tree(source, ["cat/late.jpg"])
    inline.pack(source, dest, num_shards=3)
    assert snapshot(dest, "train-*") == snapshot(tmp_path / "unbroken", "train-*")
    assert (dest / "train-00000.tfrecord").stat().st_ino == done


def test_other_options_or_codecs_are_refused_against_unfinished_work(source, dest, monkeypatch):
    write_tree(source, class_names(3))
    inline.planned(source, dest)
    with pytest.raises(shardkit.ShardkitError, match=r"--seed was 0 and is now 1.*--restart"):
        inline.pack(source, dest, seed=1)
    newer = {**recorded_options.codecs(), "pillow": "9"}
    monkeypatch.setattr(recorded_options, "codecs", lambda: newer)
    with pytest.raises(shardkit.ShardkitError, match=r"pillow was .* and is now 9"):
        inline.pack(source, dest)
    assert inline.pack(source, dest, restart=True).packed == 3


def test_a_destination_emptied_by_rm_can_be_packed_again(source, dest, files):
    os.system(f"rm -r '{dest}'/*")
    assert inline.pack(source, dest).packed == 12


def test_a_copy_without_the_work_folder_can_grow(source, dest, files):
    shutil.rmtree(dest / ".shardkit")
    write_tree(source, ["cat/new.jpg"])
    assert inline.pack(source, dest, append=True).version == 2


def test_repacking_needs_no_original_and_carries_everything_over(source, dest, tmp_path):
    write_tree(source, [f"{n}.jpg" for n in range(6)])
    rows = ["path,label,split,score,who"]
    rows += [f"{n}.jpg,{'zy'[n % 2]},{'val' if n > 3 else 'train'},0.{n}1,p{n}" for n in range(6)]
    (source / "list.csv").write_text("\n".join(rows))
    inline.pack(source / "list.csv", dest, classes=["z", "unused", "y"], group_column="who")
    shutil.rmtree(source)
    (tmp_path / "drop").write_text('{"split": "train", "key": "0.jpg"}\nval\t5.jpg\n')
    inline.pack(dest, tmp_path / "new", num_shards=2, seed=1, exclude=tmp_path / "drop")
    old, new = shardkit.open_dataset(dest), shardkit.open_dataset(tmp_path / "new")
    assert new.classes == old.classes
    assert {name: len(split) for name, split in new.items()} == {"train": 3, "val": 1}
    assert all(r == old[name].get(r.key) for name, split in new.items() for r in split)
    assert new["val"][0].meta["score"] == 0.41


def test_a_repack_equals_a_pack_of_the_originals(source, dest, files, tmp_path):
    for given, name in ((source, "direct"), (dest, "repacked")):
        inline.pack(given, tmp_path / name, num_shards=3, seed=4, resize=8)
    assert snapshot(tmp_path / "repacked", "train-*") == snapshot(tmp_path / "direct", "train-*")


def test_damage_in_the_source_dataset_stops_a_repack(dest, files, tmp_path):
    flip_bit(dest / "train-00001.tfrecord", 700)
    with pytest.raises(shardkit.DamagedDataset, match=r"train-00001\.tfrecord"):
        inline.pack(dest, tmp_path / "new")


def test_a_retried_commit_with_nothing_to_add_ends_as_the_first_did(source, dest, tmp_path):
    write_tree(source, {"a/1.jpg": jpeg(), "b/bad.jpg": b""})
    inline.pack(source, dest)
    run = inline.planned(source, dest, append=True)
    first, again = inline.finished(run), commit(run)
    assert (again.status, again.known) == (first.status, first.known) == ("up_to_date", 2)
    run = inline.planned(source / "b", tmp_path / "none")
    for _ in range(2):
        with pytest.raises(shardkit.ShardkitError, match="Nothing was packed"):
            inline.finished(run)


def test_appends_of_nothing_new_do_not_slow_later_ones(source, dest, monkeypatch):
    write_tree(source, {"a/1.jpg": jpeg(), "b/bad.jpg": b""})
    inline.pack(source, dest)
    reads, find, counts = [], CommitProtocol.find, []
    monkeypatch.setattr(CommitProtocol, "find", lambda *call: reads.append(call) or find(*call))
    for _ in range(6):
        reads.clear()
        inline.pack(source, dest, append=True)
        counts.append(len(reads))
    assert counts[5] == counts[2]


def test_the_first_command_is_still_up_to_date_after_an_append(source, dest, files):
    write_tree(source, ["cat/new.jpg"])
    inline.pack(source, dest, append=True, seed=3)
    assert inline.pack(source, dest, num_shards=2, seed=0).status == "up_to_date"


@pytest.mark.parametrize(("first", "then"), [("train", ""), ("", "train")])
def test_a_file_is_not_packed_again_under_a_root_further_up_or_down(
    source, dest, tmp_path, first, then
):
    write_tree(source, [*class_names(6, prefix="train/"), "train/cat/out.jpg"])
    (tmp_path / "drop").write_text("cat/out.jpg\ntrain/cat/out.jpg\n")
    inline.pack(source / first, dest, exclude=tmp_path / "drop")
    write_tree(source, ["train/cat/new.jpg"])
    with pytest.raises(shardkit.ShardkitError, match="6 keys"):
        inline.pack(source / then, dest, append=True, split_name="val")
    summary = inline.pack(source / then, dest, append=True)
    assert (summary.packed, summary.known, summary.skipped) == (1, 6, {"excluded": 1})


def test_a_copied_file_is_not_packed_again_into_another_split(source, dest, files, tmp_path):
    shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    with pytest.raises(shardkit.ShardkitError, match="another file, label or split"):
        inline.pack(tmp_path / "copy", dest, append=True, split="train=0.5,val=0.5")


def test_a_refusal_says_when_contents_were_not_compared(source, dest, files, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_COMPARED", 2)
    for name in files:
        os.utime(source / name, (1, 1))
    with pytest.raises(shardkit.ShardkitError, match="12 may only have been copied or touched"):
        inline.pack(source, dest, append=True)


def test_a_file_that_changed_under_the_plan_is_not_called_up_to_date(source, dest):
    write_tree(source, class_names(4))
    run = inline.planned(source, dest)
    os.utime(source / "cat/0.jpg", (1, 1))
    assert inline.finished(run).skipped == {"changed": 1}
    with pytest.raises(shardkit.ShardkitError, match=r"1 changed \(cat/0.jpg\)"):
        inline.pack(source, dest)
    assert inline.pack(source, dest, append=True).packed == 1
    assert inline.pack(source, dest).status == "up_to_date"


def test_excluding_a_skipped_image_lasts_or_says_that_it_does_not(source, dest, tmp_path):
    write_tree(source, {"a/1.jpg": jpeg(), "b/bad.jpg": b""})
    inline.pack(source, dest)
    (drop := tmp_path / "drop").write_text("b/bad.jpg")
    assert "not recorded" in inline.pack(source, dest, append=True, exclude=drop).warnings[0]
    write_tree(source, ["a/2.jpg"])
    inline.pack(source, dest, append=True, exclude=drop)
    write_tree(source, ["b/bad.jpg"])
    assert inline.pack(source, dest, append=True).status == "up_to_date"


def test_the_split_rule_lets_a_source_bring_only_another_split(source, dest, tmp_path):
    write_tree(source, class_names(12))
    inline.pack(source, dest, split="train=0.5,val=0.5")
    write_tree(tmp_path / "more", ["test/cat/1.jpg"])
    assert list(inline.pack(tmp_path / "more", dest, append=True).splits) == ["test"]
    assert inline.pack(tmp_path / "more", dest).status == "up_to_date"
    with pytest.raises(shardkit.ShardkitError, match="--append"):
        inline.pack(tmp_path / "more/test", dest, split_name="extra")


@pytest.mark.parametrize("pattern", [None, "(p.)"])
def test_a_split_by_groups_refuses_a_source_without_them(source, dest, tmp_path, pattern):
    rows = [f"{key},{key[:3]},p{n}" for n, key in enumerate(write_tree(source, class_names(8)))]
    (source / "list.csv").write_text("\n".join(["path,label,who", *rows]))
    rule = {"split": "train=0.5,val=0.5", "group_column": "who", "group_pattern": pattern}
    inline.pack(source / "list.csv", dest, **rule)
    write_tree(tmp_path / "more", ["cat/new.jpg"])
    with pytest.raises(shardkit.UsageError, match="no such column"):
        inline.pack(tmp_path / "more", dest, append=True)


def test_a_repack_grows_as_its_source_would(source, dest, tmp_path):
    write_tree(source, class_names(20, ["1", "2"]))
    (tmp_path / "drop").write_text("1/0.jpg")
    rule = {"resize": 8, "split": "train=0.5,val=0.5", "first_label": 1}
    inline.pack(source, dest, exclude=tmp_path / "drop", **rule)
    inline.pack(dest, tmp_path / "between", seed=1)
    inline.pack(tmp_path / "between", repack := tmp_path / "repack", seed=2)
    write_tree(source, class_names(10, ["5", "2"]))
    for dataset in (dest, repack):
        assert inline.pack(source, dataset, append=True).packed == 5
    old, new = shardkit.open_dataset(dest), shardkit.open_dataset(repack)
    for name in ("train", "val"):
        assert {r.key: r for r in new[name]} == {r.key: r for r in old[name]}


def test_a_repack_keeps_images_that_needed_higher_limits(source, dest, tmp_path):
    write_tree(source, class_names(3))
    inline.pack(source, dest)
    write_tree(source, ["cat/new.jpg"])
    limits = {"max_image_bytes": 1_500_000_000, "max_image_pixels": 4 * 10**9}
    inline.pack(source, dest, append=True, **limits)
    inline.pack(dest, tmp_path / "new")
    assert limits.items() <= shardkit.info(tmp_path / "new")["commits"][0]["options"].items()


def test_a_dataset_joins_another_under_its_class_names(source, dest, files, tmp_path):
    write_tree(tmp_path / "more", ["ant/1.jpg", "owl/new.jpg"])
    inline.pack(tmp_path / "more", tmp_path / "other")
    assert inline.pack(tmp_path / "other", dest, append=True).packed == 2
    assert all(key.startswith(name) for key, name in inline.contents(dest)["train"].items())
    assert inline.pack(tmp_path / "more", dest, append=True).status == "up_to_date"


@pytest.mark.parametrize(
    ("damaged", "way_on"), [("receipts/*0.json", {}), ("parts/*", {"restart": True})]
)
def test_damaged_work_gets_a_message_and_a_way_on(source, dest, damaged, way_on):
    write_tree(source, class_names(4))
    write_shard(write_tasks(inline.planned(source, dest, num_shards=2))[0])
    next(dest.glob(f".shardkit/*/{damaged}")).write_text("[")
    with pytest.raises(shardkit.ShardkitError, match="--restart" if way_on else "same command"):
        inline.pack(source, dest, num_shards=2)
    assert inline.pack(source, dest, num_shards=2, **way_on).packed == 4


def test_a_pack_to_a_bucket_never_reads_back_what_it_has_just_written(source, gcs):
    write_tree(source, class_names(4))
    inline.pack(source, "gs://bucket/dest")
    read = [request.name for request in gcs.log if request.kind == "media"]
    assert "dest/manifest.json" in read
    assert not [name for name in read if "plan.json" in name or "outcome" in name]


def test_numbers_never_join_named_classes_unasked(source, dest, files, tmp_path):
    write_tree(tmp_path / "more", ["0/a.jpg", "1/a.jpg"])
    with pytest.raises(shardkit.UsageError, match="labels are numbers"):
        inline.pack(tmp_path / "more", dest, append=True)
    classes = ["cat", "dog", "owl", "0", "1"]
    assert inline.pack(tmp_path / "more", dest, append=True, classes=classes).packed == 2


def test_a_repack_can_drop_a_class(dest, files, tmp_path):
    (tmp_path / "drop").write_text("\n".join(key for key in files if key.startswith("dog")))
    new = tmp_path / "new"
    summary = inline.pack(dest, new, exclude=tmp_path / "drop", classes=["cat", "owl"])
    assert (summary.packed, summary.classes) == (8, ["cat", "owl"])
    assert all(key.startswith(name) for key, name in inline.contents(new)["train"].items())


def test_an_earlier_version_does_not_gain_later_meta_columns(source, dest):
    write_tree(source, ["1.jpg", "2.jpg"])
    (source / "one.csv").write_text("path,label,zoom\n1.jpg,cat,2\n")
    (source / "two.csv").write_text("path,label,age,zoom\n2.jpg,cat,7,3\n")
    inline.pack(source / "one.csv", dest)
    inline.pack(source / "two.csv", dest, append=True)
    first = shardkit.open_dataset(dest, version=1)
    assert (first.meta_types, first["train"][0].meta) == ({"zoom": "int"}, {"zoom": 2})
    assert shardkit.open_dataset(dest).meta_types == {"zoom": "int", "age": "int"}


def test_the_longest_group_can_be_read_and_a_longer_one_is_refused(source, dest):
    names = write_tree(source, [f"{n}.jpg" for n in range(12)])

    def pack(size):
        rows = (f"{name},{random.Random(name).randbytes(size // 2).hex()}" for name in names)
        (source / "list.csv").write_text("\n".join(["path,site", *rows]))
        inline.pack(source / "list.csv", dest, group_column="site", split="train=1")

    with pytest.raises(shardkit.UsageError, match="longer than 20,000 bytes"):
        pack(20_002)
    pack(20_000)
    assert shardkit.verify(dest).ok
