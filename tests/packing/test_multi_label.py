"""Several labels for an image: every way to write them, and every command on the result."""

import json
import re

import pytest

import shardkit
from tests.support import inline
from tests.support.sources import flip_bit, jpeg, snapshot, write_tree

TRUTH = {"0.jpg": ["barn", "lake"], "1.jpg": ["lake"], "2.jpg": ["barn", "lake", "road"]}
CLEAN = "file,label\n0.jpg,lake|barn\n1.jpg,lake\n2.jpg,barn|lake|road\n"


@pytest.fixture
def pack(source, dest):
    write_tree(source, [f"{n}.jpg" for n in range(6)])

    def run(text, name="l.csv", **options):
        (source / name).write_text(text)
        return inline.pack(source / name, dest, **{"multi_label": True, **options})

    return run


def labels(dest, split="train"):
    data = shardkit.open_dataset(dest)
    stored = {record.key: record.labels for record in data[split]}
    return {
        key: None if found is None else [data.classes[n] for n in found]
        for key, found in stored.items()
    }


def jsonl(field):
    return "\n".join(json.dumps({"file": key, **field(names)}) for key, names in TRUTH.items())


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        (CLEAN.replace("|", " "), {}),
        (CLEAN.replace("|", "; "), {}),
        (CLEAN.replace(",", "\t").replace("|", ", "), {}),
        (CLEAN.replace("|", "/"), {"label_pattern": "([^/]+)"}),
        ("file\tlabel\n" + "\n".join(f"{k}\t{v}" for k, v in TRUTH.items()), {}),
        ("file,label\n" + "\n".join(f"{k},{n}" for k, v in TRUTH.items() for n in v * 2), {}),
        ("file\tlabel\n" + "\n".join(f"{k}\t{tuple(v)}" for k, v in TRUTH.items()), {}),
        ("file,barn,lake,road\n0.jpg,1,1.0e+00,0\n1.jpg,0,1,\n2.jpg,1,1,1", {}),
        ("3\nbarn lake road\n0.jpg  1  1 -1\n1.jpg -1  1 -1\n2.jpg  1  1  1", {"name": "l.txt"}),
        ("0.jpg,barn,lake\n1.jpg,lake\n2.jpg,barn,lake,road", {"label_column": "2..4"}),
        ("0.jpg barn lake\n1.jpg lake\n2.jpg road barn lake", {"name": "l.txt"}),
        (jsonl(lambda names: {"labels": names}), {"name": "l.jsonl"}),
        (
            jsonl(lambda names: {"classificationAnnotations": [{"displayName": n} for n in names]}),
            {"name": "l.jsonl"},
        ),
    ],
)
def test_every_way_to_write_them_gives_the_same_labels(pack, dest, text, options):
    summary = pack(text, **options)
    assert (labels(dest), summary.classes, summary.warnings) == (TRUTH, TRUTH["2.jpg"], [])
    assert summary.reading["counts"] == {"train": {"barn": 2, "lake": 3, "road": 1}}
    assert json.loads((dest / "manifest.json").read_text())["format_version"] == 1


@pytest.mark.parametrize(
    "text", ["0.jpg,hot dog\n0.jpg,bun\n1.jpg,bun", "0.jpg,hot dog|bun\n1.jpg,bun"]
)
def test_a_space_is_part_of_a_name_where_something_else_divides(pack, text):
    assert pack("file,label\n" + text).classes == ["bun", "hot dog"]


def test_a_rare_separator_is_asked_about(pack):
    text = "file,label\n0.jpg,a b\n1.jpg,b c\n2.jpg,a c\n3.jpg,a;d\n"
    with pytest.raises(shardkit.UsageError, match="unclear which") as error:
        pack(text)
    patterns = re.findall(r"--label-pattern '(.*?)'", str(error.value))
    assert [pack(text, label_pattern=p, dry_run=True).classes for p in patterns] == [
        ["a", "a b", "a c", "b c", "d"],
        ["a", "a;d", "b", "c"],
    ]


@pytest.mark.parametrize(
    "cells", [("[0, 0, 1]", "[1, 1, 0]"), ("0,0,1", "1,1,0"), ("(2,)", "(0, 1)")]
)
def test_a_vector_of_ones_and_zeros_gives_its_places(pack, dest, cells):
    pack(f"file\tlabel\n0.jpg\t{cells[0]}\n1.jpg\t{cells[1]}\n")
    assert labels(dest) == {"0.jpg": ["2"], "1.jpg": ["0", "1"]}


def test_integers_keep_their_numbers(pack, dest):
    pack("id,target\n0,10 2\n1,0\n")
    stored = {r.key: r.meta["labels"] for r in shardkit.open_dataset(dest)["train"]}
    assert stored == {"0.jpg": [2, 10], "1.jpg": [0]}


def test_none_of_the_classes_is_not_the_same_as_unlabelled(pack, dest):
    summary = pack("file,label,split\n0.jpg,a b,train\n1.jpg,,train\n2.jpg,,test\n")
    assert labels(dest) == {"0.jpg": ["a", "b"], "1.jpg": []}
    assert labels(dest, "test") == {"2.jpg": None}
    assert ["none of the classes in 1 row" in w for w in summary.warnings] == [True]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("file,a,b\n0.jpg,1,0\n1.jpg,-1,1", {}, "'a' has '-1' in row 3"),
        ("file,a,b\n0.jpg,1,0\n1.jpg,2,1", {"label_column": "a,b"}, "'a' has '2' in row 3"),
        ("file,a,b,age\n0.jpg,1,0,30\n1.jpg,1,1,40", {}, r"--label-column 'a\.\.b'"),
        ("file,tags,labels\n0.jpg,a b,c", {"label_column": "tags"}, "another column of that name"),
        ("file,label,Confidence\n0.jpg,a,1\n1.jpg,a,0", {}, "confidence in row 3 of l.csv is 0"),
        ("file,label\n0.jpg,0 2\n1.jpg,10 oops", {}, "'oops'"),
        ('file,label\n0.jpg,"[{""a"": 1}]"', {}, "dotted name"),
    ],
)
def test_doubtful_labels_are_refused(pack, text, options, message):
    with pytest.raises(shardkit.UsageError, match=message):
        pack(text, **options)


def test_an_append_inherits_the_mode_and_only_adds_classes(pack, source, dest):
    pack(CLEAN)
    assert pack(CLEAN, multi_label=None).status == "up_to_date"
    pack("file,label\n3.jpg,ant|lake\n", "more.csv", append=True, multi_label=None)
    write_tree(source, ["folders/road/9.jpg", "folders/zoo/9.jpg"])
    summary = inline.pack(source / "folders", dest, append=True)
    assert summary.classes == ["barn", "lake", "road", "ant", "zoo"]
    added = {"3.jpg": ["lake", "ant"], "road/9.jpg": ["road"], "zoo/9.jpg": ["zoo"]}
    assert labels(dest) == TRUTH | added


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("file,label\n0.jpg,bun\n1.jpg,bun\n", {}, "1 changed"),
        ("file,label\n0.jpg,bun\n", {"append": True}, "another file, label or split"),
        ("file\n4.jpg\n", {"append": True}, "has labels and the new images have none"),
        ("file,label\n4.jpg,hot dog\n", {"append": True}, "pieces of the dataset's class"),
    ],
)
def test_a_later_source_cannot_bend_the_labels(pack, text, options, message):
    pack("file,label\n0.jpg,hot dog|bun\n1.jpg,bun\n")
    with pytest.raises(shardkit.ShardkitError, match=message):
        pack(text, **options)
    more = pack("file,label\n4.jpg,hot dog\n", append=True, label_pattern="([^|;]+)")
    assert more.classes == ["bun", "hot dog"]


def test_one_label_and_several_never_share_a_dataset(pack, source, dest, tmp_path):
    pack(CLEAN)
    inline.pack(source / "l.csv", single := tmp_path / "single", label_pattern=r"(\w+)")
    with pytest.raises(shardkit.UsageError, match="packed with no --multi-label"):
        inline.pack(source / "l.csv", single, append=True, multi_label=True)
    with pytest.raises(shardkit.UsageError, match="several labels for an image"):
        inline.pack(dest, single, append=True)


def test_a_repack_keeps_the_records_and_renumbers_with_the_classes(pack, dest, tmp_path):
    pack(CLEAN + "3.jpg,\n")
    inline.pack(dest, tmp_path / "same", meta_columns="none")
    assert snapshot(tmp_path / "same", "*.tfrecord") == snapshot(dest, "*.tfrecord")
    inline.pack(tmp_path / "same", tmp_path / "other", classes=["x", "barn", "lake", "road"])
    assert labels(tmp_path / "other") == TRUTH | {"3.jpg": []}
    inline.pack(dest, tmp_path / "cut", label_pattern="(a.)")
    assert labels(tmp_path / "cut")["2.jpg"] == ["ad", "ak", "ar"]
    bare = inline.pack(dest, tmp_path / "bare", labels="none")
    assert (bare.classes, bare.meta) == ([], {})


@pytest.mark.parametrize("name", ["train-00000.tfrecord", "keys/00001.parquet"])
def test_repair_restores_them(pack, dest, name):
    pack(CLEAN + "gone.jpg,lake\n")
    flip_bit(dest / name, 300)
    assert not shardkit.verify(dest).ok
    assert shardkit.repair(dest).ok
    assert shardkit.verify(dest).ok
    assert labels(dest) == TRUTH
    assert pack(CLEAN + "gone.jpg,lake\n").status == "up_to_date"


def test_audit_and_report_compare_and_count_every_label(pack, source, dest, tmp_path):
    write_tree(source, dict.fromkeys(["0.jpg", "1.jpg"], jpeg(1)))
    write_tree(source, dict.fromkeys(["2.jpg", "3.jpg"], jpeg(2)))
    pack(CLEAN + "3.jpg,road|lake|barn\n4.jpg,\n")
    found = shardkit.audit(dest)
    (conflict,) = found.conflicts.examples
    assert {m.key: m.class_name for m in conflict} == {"0.jpg": "barn, lake", "1.jpg": "lake"}
    assert found.small_classes == {"road": 2, "barn": 3, "lake": 4}
    shardkit.report(dest, tmp_path / "page.html")
    assert "barn, lake, road" in (tmp_path / "page.html").read_text()
    assert shardkit.unpack(dest, tmp_path / "files").ok


def test_a_class_that_is_lost_to_skips_is_named(pack):
    (warning,) = pack(CLEAN + "gone.jpg,lake|zoo\n").warnings
    assert warning == "Skipping left 1 class without a training image: zoo."


def test_a_batch_has_them_as_multi_hot(pack, dest):
    pack(CLEAN + "3.jpg,\n")
    (batch,) = shardkit.open_dataset(dest)["train"].loader(4)
    rows = dict(zip(batch.keys, batch.multi_hot.tolist(), strict=True))
    assert rows == {"0.jpg": [1, 1, 0], "1.jpg": [0, 1, 0], "2.jpg": [1, 1, 1], "3.jpg": [0, 0, 0]}


def test_plain_tensorflow_and_tfds_read_them(pack, dest):
    tf, tfds = pytest.importorskip("tensorflow"), pytest.importorskip("tensorflow_datasets")
    pack(CLEAN + "3.jpg,\n")
    truth = [[], [0, 1], [0, 1, 2], [1]]
    spec = {"meta/labels": tf.io.VarLenFeature(tf.int64)}
    records = tf.data.TFRecordDataset(str(dest / "train-00000.tfrecord"))
    parsed = (tf.io.parse_single_example(record, spec)["meta/labels"] for record in records)
    assert sorted(found.values.numpy().tolist() for found in parsed) == truth
    builder = tfds.builder_from_directory(dest)
    pairs = tfds.as_numpy(builder.as_dataset(split="train", as_supervised=True))
    assert sorted(found.tolist() for _, found in pairs) == truth
    assert builder.info.features["image/class/label"].names == ["barn", "lake", "road"]
