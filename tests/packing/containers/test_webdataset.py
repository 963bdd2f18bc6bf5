"""In a tar, the files that share a stem are one record."""

import json
import tarfile

import pytest

import shardkit
from tests.support import inline
from tests.support.containers import tarred
from tests.support.sources import jpeg, write_tree


def samples(numbers, endings=("cls", "txt", "json"), stem="{:04}"):
    files = {}
    for n in numbers:
        sides = {"cls": f"{n % 3}\n", "txt": f"café {n}", "json": json.dumps({"kind": "ab"[n % 2]})}
        files[f"{stem.format(n)}.jpg"] = jpeg(n)
        files |= {f"{stem.format(n)}.{e}": sides[e.rpartition(".")[2]].encode() for e in endings}
    return files


def records(dest):
    data = shardkit.open_dataset(dest)
    return {r.key: (split, r.label, r.meta, r.image) for split in data for r in data[split]}


def test_side_files_give_labels_and_meta_and_the_names_of_tars_give_splits(source, dest):
    tars = {"pets-train-0.tar": range(4), "pets-train-1.tar": range(4, 9), "pets-val-0.tar": [9]}
    write_tree(source, {name: tarred(samples(numbers)) for name, numbers in tars.items()})
    summary = inline.pack(source / "*.tar", dest)
    assert (summary.ignored, summary.warnings, summary.classes) == ({}, [], ["0", "1", "2"])
    meta = [{"txt": f"café {n}", "json": {"kind": "ab"[n % 2]}} for n in range(10)]
    expected = {
        f"{n:04}.jpg": ("train" if n < 9 else "val", n % 3, meta[n], jpeg(n)) for n in range(10)
    }
    assert records(dest) == expected
    (dest / "train-00000.tfrecord").unlink()
    assert shardkit.repair(dest).ok
    assert records(dest) == expected


def test_img2dataset_has_no_label_unless_a_field_of_its_json_is_named(source, dest, tmp_path):
    write_tree(source, {"00000.tar": tarred(samples(range(4), ("txt", "json")))})
    assert inline.pack(source / "00000.tar", dest).meta == {"json": "json", "txt": "string"}
    assert set(inline.contents(dest)["train"].values()) == {None}
    inline.pack(source / "00000.tar", tmp_path / "kinds", label_column="json.kind")
    assert inline.contents(tmp_path / "kinds")["train"] == {
        f"{n:04}.jpg": "ab"[n % 2] for n in range(4)
    }


def test_a_bad_or_missing_side_file_costs_its_image_and_one_without_an_image_is_counted(
    source, dest
):
    files = samples(range(9)) | {"0001.json": b"{", "0002.txt": b"\xff", "0099.cls": b"1"}
    del files["0003.cls"]
    write_tree(source, {"a.tar": tarred(files)})
    summary = inline.pack(source / "a.tar", dest, max_skipped=3)
    assert (summary.packed, summary.ignored) == (6, {".cls": 1})
    reasons = {"0001.jpg": "unreadable", "0002.jpg": "unreadable", "0003.jpg": "no_label"}
    assert inline.skipped(dest) == reasons


@pytest.mark.parametrize(
    ("stem", "endings"),
    [
        ("deep/er/{}", ["cls"]),
        ("v1.{}", ["cls"]),
        ("{0}.rf.{0}", ["cls"]),
        ("{}", ["out.cls", "en.txt"]),
    ],
)
def test_stems_may_have_folders_and_dots(stem, endings, source, dest):
    write_tree(source, {"a.tar": tarred(samples(range(6), endings, stem))})
    inline.pack(source / "a.tar", dest)
    assert {image: label for _, label, _, image in records(dest).values()} == {
        jpeg(n): n % 3 for n in range(6)
    }


def test_a_record_of_two_images_needs_a_choice(source, dest):
    depths = {f"{n:04}.depth.png": jpeg(-n) for n in range(3)}
    write_tree(source, {"a.tar": tarred(samples(range(3)) | depths)})
    with pytest.raises(shardkit.UsageError, match=r"share a stem.*--image-column jpg"):
        inline.pack(source / "a.tar", dest)
    summary = inline.pack(source / "a.tar", dest, image_column="jpg")
    assert (summary.packed, summary.ignored) == (3, {"not .jpg": 3})


def test_the_target_of_a_dead_link_is_no_caption(source, dest):
    link = {"0001.txt": {"type": tarfile.SYMTYPE, "linkname": "../gone"}}
    write_tree(source, {"a.tar": tarred(samples(range(3)) | link)})
    inline.pack(source / "a.tar", dest, max_skipped=1)
    assert inline.skipped(dest) == {"0001.jpg": "unreadable"}


def test_a_text_may_differ_between_tars_unless_it_belongs_to_an_image(source, dest, tmp_path):
    tars = {f"{n}.tar": tarred(samples([n]) | {"info.json": b"%d" % n}) for n in range(2)}
    write_tree(source, tars)
    assert inline.pack(source / "*.tar", dest).packed == 2
    write_tree(source, {"2.tar": tarred(samples([1]) | {"0001.cls": b"2"})})
    with pytest.raises(shardkit.UsageError, match=r"different files named 0001.cls"):
        inline.pack(source / "*.tar", tmp_path / "no")


def test_tars_with_the_same_stems_keep_their_labels_and_splits(source, dest):
    tars = {
        f"{s}-0.tar": tarred(samples(range(3), ["cls"]) | {"0000.jpg": jpeg(s)})
        for s in ("train", "val")
    }
    write_tree(source, tars)
    summary = inline.pack(source / "*.tar", dest, archive_folders=True)
    assert not any("--split-map" in warning for warning in summary.warnings)
    assert inline.contents(dest)["val"] == {f"val-0/{n:04}.jpg": str(n) for n in range(3)}
