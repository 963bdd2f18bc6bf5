"""Parquet with images in it, and the TFRecords of other tools."""

import pytest

import shardkit
from tests.support import inline
from tests.support.containers import hugging_face, tfrecords
from tests.support.sources import flip_bit, jpeg, snapshot, write_tree

NAMES = ["tench, Tinca tinca", "owl", "cat", "unused"]


def rows(numbers, path="{}.jpg", **fields):
    return [
        {"image": {"bytes": jpeg(n), "path": path and path.format(n)}, "label": n % 3, **fields}
        for n in numbers
    ]


def by_image(dest):
    data = shardkit.open_dataset(dest)
    return {r.image: (split, r.label) for split in data for r in data[split]}


def assert_mends(dest):
    whole = snapshot(dest, "*.tfrecord") | snapshot(dest, "keys/*")
    for name in ("train-00000.tfrecord", "keys/00001.parquet"):
        (dest / name).unlink()
        assert shardkit.repair(dest).ok
    assert snapshot(dest, "*.tfrecord") | snapshot(dest, "keys/*") == whole


def test_hugging_face_keeps_its_keys_class_numbers_and_splits(source, dest):
    files = {
        "train-00000-of-00002.parquet": rows(range(7), score=0.5),
        "train-00001-of-00002.parquet": rows(range(7, 12), score=1.0),
        "validation-00000-of-00001.parquet": rows(range(12, 15), score=None),
        "test-00000-of-00001.parquet": rows([15], label=-1),
    }
    write_tree(source, {name: hugging_face(its, label=NAMES) for name, its in files.items()})
    summary = inline.pack(source / "*.parquet", dest)
    assert (summary.classes, summary.meta) == (NAMES, {"score": "float"})
    expected = {jpeg(n): ("train" if n < 12 else "validation", n % 3) for n in range(15)}
    assert by_image(dest) == expected | {jpeg(15): ("test", None)}
    assert shardkit.open_dataset(dest)["train"].get("8.jpg").meta == {"score": 1.0}
    assert inline.work_files(snapshot(dest)) == []
    assert inline.pack(source / "*.parquet", dest).status == "up_to_date"
    assert_mends(dest)


def test_a_file_that_is_missing_from_a_numbered_set_is_pointed_out(source, dest):
    names = ["train-00000-of-00003", "train-00002-of-00003", "test-00000-of-00001"]
    files = {f"{name}.parquet": rows(range(3 * n, 3 * n + 3)) for n, name in enumerate(names)}
    write_tree(source, {name: hugging_face(its, label=NAMES) for name, its in files.items()})
    [warning] = [w for w in inline.pack(source / "*.parquet", dest).warnings if "download" in w]
    assert "only 2 of the 3 files of train." in warning


@pytest.mark.parametrize("path", [None, "same.jpg"])
def test_records_without_names_of_their_own_are_keyed_by_place(path, source, dest):
    write_tree(source, {"a.parquet": hugging_face(rows(range(3), path), label=NAMES)})
    inline.pack(source / "*.parquet", dest)
    write_tree(source, {"b.parquet": hugging_face(rows([4], path), label=NAMES)})
    assert inline.pack(source / "*.parquet", dest, append=True).packed == 1
    keys = ["a/000000.jpg", "a/000001.jpg", "a/000002.jpg", "b/000000.jpg"]
    assert inline.contents(dest)["train"] == dict(zip(keys, [*NAMES[:3], "owl"], strict=True))
    assert_mends(dest)


def test_an_append_never_changes_what_the_keys_are(source, dest):
    write_tree(source, {"a.parquet": hugging_face(rows(range(3)))})
    inline.pack(source / "*.parquet", dest)
    write_tree(source, {"b.parquet": hugging_face(rows([4], "0.jpg"))})
    with pytest.raises(shardkit.UsageError, match=r"repeats 0.jpg"):
        inline.pack(source / "*.parquet", dest, append=True)


def test_twin_class_names_stay_apart_and_several_labels_get_names(source, dest):
    tagged = [row | {"label": [n, 2]} for n, row in enumerate(rows(range(2)))]
    write_tree(source, {"a.parquet": hugging_face(tagged, label=["crane", "owl", "crane"])})
    summary = inline.pack(source / "a.parquet", dest, multi_label=True)
    assert summary.classes == ["crane (0)", "owl", "crane (2)"]
    assert {r.key: list(r.labels) for r in shardkit.open_dataset(dest)["train"]} == {
        "0.jpg": [0, 2],
        "1.jpg": [1, 2],
    }


def test_a_row_without_an_image_is_skipped_and_other_bytes_are_named(source, dest):
    table = [{"img": (n and jpeg(n)) or None, "mask": b"m", "id": n} for n in range(3)]
    write_tree(source, {"a.parquet": hugging_face(table)})
    summary = inline.pack(source / "a.parquet", dest, max_skipped=1)
    assert (summary.packed, inline.skipped(dest)) == (2, {"0": "unreadable"})
    assert summary.warnings == ["Left out 'mask': meta holds no bytes but text."]


TWO_LABELS = [{"img": jpeg(), "fine": 0, "coarse": 1}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a": hugging_face(TWO_LABELS, fine=NAMES, coarse=NAMES)},
            "could be the label: 'fine', 'c",
        ),
        ({"a": hugging_face(rows([2]), label=["a", "b"])}, "has 2, but the source names only"),
        (
            {"a": hugging_face(rows([0]), label=["a"]), "b": hugging_face(rows([3]), label=["b"])},
            "differently",
        ),
        ({"train": hugging_face(rows([0])), "more": hugging_face(rows([1]))}, "states a split"),
        (
            {"a": hugging_face(rows([0])), "b": hugging_face(rows([1]))[:-9]},
            r"b\.parquet is cut short",
        ),
    ],
    ids=["two labels", "no such class", "other classes", "half a split", "cut"],
)
def test_parquet_with_two_readings_or_none_is_refused(files, message, source, dest):
    write_tree(source, {f"{name}.parquet": data for name, data in files.items()})
    with pytest.raises(shardkit.ShardkitError, match=message):
        inline.pack(source / "*.parquet", dest)


def imagenet(numbers):
    return [
        {
            "image/encoded": jpeg(n),
            "image/filename": f"{n}.JPEG",
            "image/class/label": n % 3,
            "image/class/text": NAMES[n % 3],
            "image/height": 16,
            "image/object/bbox/xmin": [0.25],
            "offsets": [-1, 2**40][: 1 + n % 2],
        }
        for n in numbers
    ]


@pytest.mark.parametrize("compressed", [False, True])
def test_imagenet_s_tfrecords_are_shuffled_and_balanced(compressed, source, dest):
    parts = {"train-00000-of-00002": range(11), "train-00001-of-00002": [11]}
    parts["validation-00000-of-00001"] = range(12, 15)
    write_tree(source, {name: tfrecords(imagenet(its), compressed) for name, its in parts.items()})
    inline.pack(source / "*", dest, num_shards="train=2,validation=1")
    assert by_image(dest) == {
        jpeg(n): ("train" if n < 12 else "validation", n % 3) for n in range(15)
    }
    assert [len(snapshot(dest)[f"index/train-0000{n}.idx"].splitlines()) for n in (0, 1)] == [6, 6]
    assert shardkit.open_dataset(dest)["train"].get("1.JPEG").meta == {
        "image/class/text": "owl",
        "image/object/bbox/xmin": [0.25],
        "offsets": [-1, 2**40],
    }
    assert_mends(dest)


def test_a_folder_of_tfds_gives_its_splits_and_class_names(source, dest):
    records = [{"image": jpeg(n), "label": n % 3} for n in range(6)]
    files = {
        "my_test_pets-train.tfrecord-00000-of-00001": tfrecords(records[:4]),
        "my_test_pets-extra.tfrecord-00000-of-00001": tfrecords(records[4:]),
        "label.labels.txt": "\n".join(NAMES).encode(),
        "features.json": b"{}",
    }
    write_tree(source, files)
    assert inline.pack(source, dest).classes == NAMES
    assert by_image(dest) == {jpeg(n): ("train" if n < 4 else "extra", n % 3) for n in range(6)}
    assert_mends(dest)


def test_flags_name_unusual_features_in_files_of_any_name(source, dest):
    records = [{"left": jpeg(n), "right": jpeg(-n), "y": "ab"[n % 2], "n": f"x{n}"} for n in (1, 2)]
    write_tree(source, {"a.tfrec": tfrecords(records), "a.bin": tfrecords(records)})
    with pytest.raises(shardkit.UsageError, match=r"'left', 'n', 'right', 'y'.*--image-column"):
        inline.pack(source / "a.tfrec", dest)
    inline.pack(source / "a.bin", dest, image_column="right", label_column="y", path_column="n")
    assert inline.contents(dest) == {"train": {"x1": "b", "x2": "a"}}
    assert set(by_image(dest)) == {jpeg(-1), jpeg(-2)}


def test_shardkit_s_own_shards_are_read_as_plain_tfrecords(source, dest, tmp_path):
    write_tree(source, ["cat/1.jpg", "dog/2.jpg"])
    inline.pack(source, tmp_path / "first")
    inline.pack(tmp_path / "first/train-*", dest)
    assert inline.contents(dest) == inline.contents(tmp_path / "first")


def test_tfrecords_that_are_cut_damaged_or_no_examples_are_refused(source, dest):
    data = tfrecords(imagenet(range(3)))
    files = {"cut": data[:-1], "flipped": data, "gzip": tfrecords(imagenet([1]), True)[:-4]}
    write_tree(
        source, {f"{n}.tfrecord": d for n, d in (files | {"text": tfrecords([b"hi"])}).items()}
    )
    flip_bit(source / "flipped.tfrecord", 99)
    for name in files:
        with pytest.raises(shardkit.ShardkitError, match=r"is cut short, damaged"):
            inline.pack(source / f"{name}.tfrecord", dest)
    with pytest.raises(shardkit.ShardkitError, match=r"is no tf.train.Example"):
        inline.pack(source / "text.tfrecord", dest)


def test_a_name_that_files_share_never_joins_the_splits_of_their_folders(source, dest):
    names = ["train/a", "train/b", "train/c", "test/a"]
    files = {
        f"{name}-00000-of-00001.parquet": hugging_face(rows([n])) for n, name in enumerate(names)
    }
    write_tree(source, files)
    inline.pack(source / "*/*.parquet", dest)
    assert by_image(dest) == {jpeg(n): ("train" if n < 3 else "test", n % 3) for n in range(4)}


def test_files_that_differ_only_in_their_endings_keep_all_records(source, dest):
    one, other = ([{"image": jpeg(n), "label": 0}] for n in range(2))
    write_tree(source, {"a.tfrecord": tfrecords(one), "a.tfrecord.gz": tfrecords(other, True)})
    inline.pack(source / "a.tfrec*", dest)
    assert set(by_image(dest)) == {jpeg(0), jpeg(1)}


def test_a_field_is_bytes_by_its_type_and_not_by_its_name(source, dest):
    table = rows([0], about={"is_binary": True}, masks=[{"bytes": b"m"}])
    write_tree(source, {"a.parquet": hugging_face(table)})
    assert inline.pack(source / "a.parquet", dest).meta == {"about": "json"}
