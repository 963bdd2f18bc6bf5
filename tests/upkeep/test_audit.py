import json
import tempfile
from collections import defaultdict

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardkit
from shardkit.format.manifest import Manifest
from shardkit.upkeep import audit, regrouping
from tests.support.inline import contents, pack
from tests.support.sources import class_names, jpeg, write_tree

IMAGES = {
    "train/cat/leak.jpg": 1,
    "val/cat/leak.jpg": 1,
    "train/cat/a.jpg": 2,
    'train/cat/b "\x1b[2J.jpg': 2,
    "train/cat/which.jpg": 3,
    "train/dog/which.jpg": 3,
    "train/dog/fine.jpg": 4,
    "val/owl/fine.jpg": 5,
}


@pytest.fixture
def flawed(source, dest):
    write_tree(source, {name: jpeg(seed) for name, seed in IMAGES.items()})
    pack(source, dest, num_shards=2)
    return dest


def keys(finding):
    return [[member.key for member in members] for members in finding.examples]


def test_each_fault_is_found_from_the_indexes_alone(flawed):
    data = shardkit.open_dataset(flawed)
    (first, _) = shardkit.audit(flawed).leaks.examples[0]
    assert data[first.split][first.position].key == first.key
    for shard in flawed.glob("*.tfrecord"):
        shard.unlink()
    result, names = shardkit.audit(flawed), list(IMAGES)
    assert not result.ok
    assert keys(result.leaks) == [[names[1], names[0]]]
    assert keys(result.conflicts) == [names[4:6]]
    assert sorted(keys(result.duplicates)) == [names[2:4], names[4:6]]
    assert result.small_classes == {"owl": 0, "dog": 2, "cat": 4}


def test_a_repack_without_the_listed_records_is_clean(flawed, tmp_path, command):
    result = command("audit", flawed, "--write-exclude", tmp_path / "drop.jsonl")
    assert result.exit_code == 1
    assert "\x1b" not in result.stdout and "val/cat/leak.jpg" in result.stdout
    pack(flawed, tmp_path / "clean", exclude=str(tmp_path / "drop.jsonl"))
    kept = {key for split in contents(tmp_path / "clean").values() for key in split}
    assert kept == {"val/cat/leak.jpg", "train/cat/a.jpg", "train/dog/fine.jpg", "val/owl/fine.jpg"}
    again = command("audit", tmp_path / "clean", "--json")
    assert (again.exit_code, json.loads(again.stdout)["to_drop"]) == (0, 0)


def test_a_group_in_two_splits_is_a_leak(source, dest):
    write_tree(source, ["train/x/p1_a.jpg", "train/x/p2_a.jpg", "test/x/p1_b.jpg"])
    pack(source, dest, group_pattern=r"(p\d)_")
    result = shardkit.audit(dest)
    assert (result.ok, result.leaks.count, result.to_drop) == (False, 0, 1)
    assert [(m.split, m.group) for m in result.group_leaks.examples[0]] == [
        ("test", "p1"),
        ("train", "p1"),
    ]


def test_a_placeholder_is_no_small_class(source, dest):
    write_tree(source, class_names(29))
    pack(source, dest, first_label=1)
    assert shardkit.audit(dest).small_classes == {"owl": 9}


SPLITS = ["test", "train", "val"]
RECORDS = st.tuples(
    st.integers(0, 2), st.integers(0, 5), st.integers(-1, 2), st.sampled_from([None, "g", "h", "i"])
)


def by(column, records):
    sets = defaultdict(list)
    for record in records:
        sets[record[column]].append(record)
    return [members for value, members in sets.items() if value is not None]


def counts(records):
    def spanning(column):
        return sum(len({r[0] for r in members}) > 1 for members in by(column, records))

    images = by(1, records)
    conflicts = sum(len({r[2] for r in members} - {-1}) > 1 for members in images)
    duplicates = sum(len(part) > 1 for members in images for part in by(0, members))
    return spanning(1), spanning(3), conflicts, duplicates


@given(st.lists(RECORDS, min_size=1, max_size=14))
def test_the_arrays_agree_with_plain_loops_and_what_is_kept_is_clean(records):
    split, image, label, group = zip(*records, strict=True)
    census = pa.table(
        {
            "key": [f"{n:02}" for n in range(len(records))],
            "label": label,
            "content_hash": pa.array([bytes([n] * 16) for n in image], pa.binary(16)),
            "group": pa.array(group, pa.large_string()),
            "split": split,
            "position": range(len(records)),
        }
    )
    manifest = Manifest(id="", classes=["a", "b", "c"], splits={name: [] for name in SPLITS})
    result, why = audit.audit_rows("", manifest, pa.concat_tables([census[:3], census[3:]]))
    found = result.leaks, result.group_leaks, result.conflicts, result.duplicates
    assert tuple(finding.count for finding in found) == counts(records)
    kept = [record for record, reason in zip(records, why, strict=True) if reason < 0]
    assert counts(kept) == (0, 0, 0, 0)
    tested = [record for record in records if record[0] == 0]
    agreed = {m[0][1] for m in by(1, tested) if len({r[2] for r in m} - {-1}) < 2}
    assert {record[1] for record in kept if record[0] == 0} == agreed


@pytest.mark.parametrize("name", ["manifest.json", "index/x", "train-drop.txt", "", "keys"])
def test_the_list_never_replaces_a_file_of_the_dataset(flawed, tmp_path, name):
    (tmp_path / "link").symlink_to(flawed)
    with pytest.raises(shardkit.UsageError):
        shardkit.audit(flawed, write_exclude=tmp_path / "link" / name)


@pytest.mark.parametrize("multi_label", [False, True])
def test_an_audit_in_parts_finds_the_same(multi_label, source, dest, tmp_path, monkeypatch):
    write_tree(source, {f"{n}.jpg": jpeg(n % 25) for n in range(40)})
    rows = (
        f"{n}.jpg,{'abc'[n % 15 % 3 * (n < 33)]},{SPLITS[n % 7 % 3]},{n % 31}" for n in range(40)
    )
    (source / "list.csv").write_text("\n".join(["path,label,split,who", *rows]))
    pack(source / "list.csv", dest, group_column="who", multi_label=multi_label, num_shards=2)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def found():
        result = shardkit.audit(dest, write_exclude=tmp_path / "drop.jsonl")
        faults = result.leaks, result.group_leaks, result.conflicts, result.duplicates
        assert all(fault.count for fault in faults)
        lines = sorted((tmp_path / "drop.jsonl").read_text().splitlines())
        examples = [(f.count, f.records, sorted(f.examples, key=repr)) for f in faults]
        return result.records, result.to_drop, result.small_classes, lines, examples

    whole = found()
    monkeypatch.setattr(regrouping, "PART_ROWS", 8)
    assert found() == whole
    assert list(temporary.iterdir()) == []


def test_too_many_records_are_refused_at_once(flawed, monkeypatch):
    monkeypatch.setattr(audit, "MAX_RECORDS", 7)
    with pytest.raises(shardkit.ShardkitError, match="DuckDB"):
        shardkit.audit(flawed)


def test_the_list_can_go_to_a_bucket_over_an_older_one(gcs, uploaded):
    gcs.put("bucket", "drop.jsonl", b"old")
    assert shardkit.audit(uploaded, write_exclude="gs://bucket/drop.jsonl", anonymous=True).ok
    assert gcs.get("bucket", "drop.jsonl") == b""


def test_small_classes_are_counted_in_a_split_called_training(source, dest):
    write_tree(source, ["training/cat/0.jpg", *(f"val/cat/{n}.jpg" for n in range(10))])
    pack(source, dest)
    assert shardkit.audit(dest).small_classes == {"cat": 1}


def test_a_name_with_a_final_slash_does_not_become_a_file(flawed, tmp_path):
    with pytest.raises(shardkit.UsageError, match="is a folder"):
        shardkit.audit(flawed, write_exclude=f"{tmp_path}/lists/")
