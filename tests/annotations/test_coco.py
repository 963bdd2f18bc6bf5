"""COCO files are read as their tools write them, or refused with the cause."""

import gzip
import json

import pytest

import shardkit
from shardkit import ShardkitError, UsageError
from tests.annotations.drawn import (
    box_of,
    captions,
    coco,
    column,
    instances,
    picture,
    records,
    saved,
)
from tests.support.inline import pack, planned, skipped
from tests.support.sources import snapshot, write_tree


def test_objects_and_captions_become_typed_meta_in_format_1(source, dest):
    coco(source, range(3))
    document = instances(range(3), area=480.5, iscrowd=0, segmentation=[[1, 2.5, 3, 4, 5, 6]])
    crowd = {"counts": [6000, 144], "size": [64, 96]}
    document["annotations"][2] |= {"image_id": 0, "category_id": 90, "iscrowd": 1}
    document["annotations"][2] |= {"segmentation": crowd, "bbox": [0.1, 0.2, 30.33, 4]}
    document["images"][0]["license"] = 3
    files = [
        saved(source / "instances.json", document),
        saved(source / "c.json", captions(range(3))),
    ]
    summary = pack(files, dest)
    assert (summary.classes, summary.warnings) == (["dog", "owl", "ant"], [])
    found = records(dest)
    assert found["0.jpg"].meta == {
        "boxes": [*box_of(0), 0.1, 0.2, 30.33, 4],
        "categories": ["dog", "ant"],
        "category_ids": [2, 90],
        "annotation_ids": [100, 102],
        "iscrowd": [0, 1],
        "area": [480.5, 480.5],
        "segmentation": [[[1, 2.5, 3, 4, 5, 6]], crowd],
        "box_frame": [96, 64],
        "original_size": [96, 64],
        "captions": ["Höhe 0 a", "Höhe 0 b"],
        "image_id": 0,
        "license": 3,
        "labels": [0, 2],
    }
    assert (found["2.jpg"].meta["boxes"], found["2.jpg"].labels) == ([], [])
    assert json.loads((dest / "manifest.json").read_text())["format_version"] == 1
    assert shardkit.verify(dest).ok and pack(files, dest).status == "up_to_date"


def test_cocos_own_layout_gives_its_splits(source, dest):
    for name, numbers in {"train2017": range(4), "val2017": range(4, 6), "test2017": [6]}.items():
        write_tree(source / name, {f"{n}.jpg": picture(box_of(n)) for n in numbers})
        if name == "test2017":
            bare = {key: its for key, its in instances(numbers).items() if key != "annotations"}
            saved(source / "annotations/image_info_test2017.json", bare)
        else:
            saved(source / f"annotations/instances_{name}.json", instances(numbers))
            saved(source / f"annotations/captions_{name}.json", captions(numbers))
    summary = pack(f"{source}/annotations/*.json", dest, image_root=source)
    assert {n: s.records for n, s in summary.splits.items()} == {"train": 4, "val": 2, "test": 1}
    data = shardkit.open_dataset(dest)
    record = data["val"].get("val2017/5.jpg")
    assert (record.meta["boxes"], record.meta["captions"][0]) == (box_of(5), "Höhe 5 a")
    assert (data["test"][0].labels, "boxes" in data["test"][0].meta) == (None, False)


def test_a_file_in_each_splits_folder_may_reuse_names_and_ids(source, dest):
    for split, numbers in {"train": range(4), "valid": range(2)}.items():
        coco(source / split, numbers, "_annotations.coco.json")
    pack(f"{source}/*/_annotations.coco.json", dest)
    valid = shardkit.open_dataset(dest)["valid"]
    assert {r.key: r.meta["boxes"] for r in valid} == {f"valid/{n}.jpg": box_of(n) for n in (0, 1)}


def test_a_folder_that_only_mentions_a_split_names_none(source, dest):
    assert list(pack(coco(source / "test_project"), dest).splits) == ["train"]


def test_captions_alone_give_no_classes(source, dest):
    coco(source, range(2))
    assert pack(saved(source / "captions.json", captions(range(2))), dest, resize=32).classes == []
    assert column(dest, "captions")["1.jpg"] == ["Höhe 1 a", "Höhe 1 b"]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        (
            "A.JSON",
            lambda d: json.dumps(d, indent=2, sort_keys=True).replace("\n", "\r\n").encode(),
        ),
        ("a.json", lambda d: json.dumps(d).encode("utf-8-sig")),
        ("a.json", lambda d: json.dumps(d).encode("utf-16")),
        ("a.json.gz", lambda d: gzip.compress(json.dumps(d).encode())),
        ("a.json", lambda d: json.dumps(d | {"annotations": d["annotations"][::-1]}).encode()),
    ],
)
def test_however_the_file_is_saved_the_shards_are_the_same(source, dest, tmp_path, name, encode):
    clean = coco(source, segmentation=[[1, 2.5, 3, 4, 5, 6]])
    (source / name).write_bytes(encode(json.loads(clean.read_text())))
    pack(clean, tmp_path / "clean")
    pack(source / name, dest)
    assert snapshot(dest, "train-*") == snapshot(tmp_path / "clean", "train-*") != {}


def test_ids_and_sizes_may_be_text_and_text_may_look_like_polygons(source, dest):
    coco(source, [0])
    document = instances([0], note='"segmentation": [[1, 2]]')
    document["images"][0] |= {"id": "0", "width": "96", "height": 64.0}
    pack(saved(source / "a.json", document), dest)
    meta = records(dest)["0.jpg"].meta
    assert (meta["boxes"], meta["box_frame"]) == (box_of(0), [96, 64])
    assert meta["note"] == ['"segmentation": [[1, 2]]']


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"category_id": 3}, "category_id 3 is not among"),
        ("annotations", {"bbox": [1, 2, 3]}, "not the four numbers"),
        ("annotations", {"bbox": [1, 2, "3", 4]}, "not the four numbers"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "not the four numbers"),
        ("annotations", {"bbox": [9, 9, -3, 4]}, "negative width"),
        ("annotations", {"bbox": []}, "1.jpg has no bbox"),
        ("annotations", {"image_id": None}, "without image_id"),
        ("annotations", {"area": "large"}, "is no number"),
        ("images", {"id": 0}, "two images with the id 0"),
        ("images", {"file_name": "0.jpg"}, "lists 0.jpg twice"),
        ("images", {"file_name": None}, "without file_name"),
        ("images", {"file_name": "\ud800.jpg"}, "no Unicode"),
        ("categories", {"id": 7}, "two categories with the id 7"),
    ],
)
def test_a_fault_is_named_and_nothing_is_packed(source, dest, part, change, message):
    document = json.loads(coco(source).read_text())
    document[part][1] |= change
    with pytest.raises(ShardkitError, match=message):
        pack(saved(source / "instances.json", document), dest)
    assert not (dest / "manifest.json").exists()


def test_a_file_that_is_cut_anywhere_is_refused(source, dest):
    text = (file := coco(source, [0], segmentation=[[1, 2, 3, 4, 5, 6]])).read_text()
    for end in range(1, len(text), 7):
        file.write_text(text[:end])
        with pytest.raises(ShardkitError, match=r"instances\.json"):
            pack(file, dest)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"bbox": [0.1, 0.2, 0.5, 0.5]}, "not in fractions"),
        ({"bbox": [50, 30, 90, 60]}, "may be two corners"),
    ],
)
def test_boxes_in_another_form_are_pointed_out(source, dest, change, warning):
    assert warning in "".join(pack(coco(source, **change), dest).warnings)


def test_missing_images_and_stray_annotations_are_accounted_for(source, dest):
    document = instances(range(6))
    coco(source, range(4))
    del document["images"][5]
    summary = pack(saved(source / "instances.json", document), dest)
    assert skipped(dest) == {"4.jpg": "missing"}
    assert "1 image id not among its images" in "".join(summary.warnings)


def test_two_files_must_not_both_describe_an_image(source, dest):
    first = coco(source, name="instances_train.json")
    with pytest.raises(UsageError, match="both have objects"):
        pack([first, coco(source, name="keypoints_train.json")], dest)
    with pytest.raises(UsageError, match="in train and in val"):
        pack([first, coco(source, name="instances_val.json")], dest)
    with pytest.raises(UsageError, match="--split-map"):
        pack([coco(source, [7], "extra.json"), source / "instances_val.json"], dest)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_list_with_a_column_named_images_is_still_a_list(source, dest, rows):
    coco(source)
    lines = [json.dumps({"path": f"{n}.jpg", "label": "a", "images": []}) for n in range(rows)]
    (source / "list.json").write_text("\n".join(lines))
    assert pack(source / "list.json", dest, path_column="path").packed == rows


def test_options_choose_columns_groups_and_labels(source, dest):
    document = json.loads(coco(source, range(30)).read_text())
    for image in document["images"]:
        image["video"] = image["id"] // 3
    options = {"group_column": "video", "split": "train=0.5,val=0.5", "labels": "none"}
    summary = pack(saved(source / "a.json", document), dest, meta_columns="boxes", **options)
    assert (summary.classes, sorted(summary.meta)) == ([], ["box_frame", "boxes"])
    assert [split.records % 3 for split in summary.splits.values()] == [0, 0]
    with pytest.raises(UsageError, match="--label-column does not apply"):
        pack(source / "a.json", dest.with_name("other"), label_column="x")


def test_an_append_joins_categories_by_name_and_notices_changed_boxes(source, dest):
    pack(file := coco(source, range(4)), dest, resize=32)
    coco(source, range(6))
    document = instances(range(4, 6))
    document["categories"] = [{"id": 2, "name": "yak"}, {"id": 7, "name": "dog"}]
    summary = pack(saved(source / "more.json", document), dest, append=True)
    assert (summary.packed, summary.classes) == (2, ["dog", "owl", "ant", "yak"])
    found = records(dest)
    assert [found[f"{n}.jpg"].labels for n in (3, 4, 5)] == [[1], [3], [0]]
    assert found["5.jpg"].meta["boxes"] == [number / 2 for number in box_of(5)]
    saved(file, instances(range(4), bbox=[1, 1, 2, 2]))
    with pytest.raises(ShardkitError, match="boxes"):
        pack(file, dest)


def test_a_stopped_pack_resumes_only_with_the_same_annotations(source, dest):
    text = (file := coco(source)).read_text()
    planned(file, dest)
    saved(file, instances(range(6), bbox=[1, 1, 2, 2]))
    with pytest.raises(ShardkitError, match="unfinished work of a different pack"):
        pack(file, dest)
    file.write_text(text)
    pack(file, dest)
    assert column(dest, "boxes") == {f"{n}.jpg": box_of(n) for n in range(6)}


def test_a_panoptic_files_segments_are_objects_and_its_pngs_attach(source, dest):
    document = json.loads(coco(source / "val2017", range(3)).read_text())
    document["annotations"] = [
        {"image_id": its.pop("image_id"), "file_name": "x.png", "segments_info": [its] * n}
        for n, its in enumerate(document["annotations"])
    ]
    write_tree(source / "panoptic_val2017", {f"{n}.png": b"mask %d" % n for n in range(3)})
    file = saved(source / "panoptic_val2017.json", document)
    pack(file, dest, attach={"mask": source / "panoptic_val2017"})
    assert {key: (r.meta["boxes"], r.meta["mask"]) for key, r in records(dest).items()} == {
        f"val2017/{n}.jpg": (box_of(n) * n, b"mask %d" % n) for n in range(3)
    }


def test_lvis_names_its_images_by_their_urls(source, dest):
    document = instances(range(2))
    for image, folder in zip(document["images"], ["train2017", "val2017"], strict=True):
        key = f"{folder}/{image.pop('file_name')}"
        image |= {"coco_url": f"http://coco.example/{key}", "neg_category_ids": [90]}
        write_tree(source, {key: picture(box_of(image["id"]))})
    assert list(pack(saved(source / "lvis_v1_val.json", document), dest).splits) == ["val"]
    assert column(dest, "boxes") == {"train2017/0.jpg": box_of(0), "val2017/1.jpg": box_of(1)}
    assert column(dest, "neg_category_ids")["val2017/1.jpg"] == [90]


@pytest.mark.parametrize(
    "fields",
    [
        {"visible": {"segmentation": [[1, 2, 3, 4]]}, "segmentation": [[5, 6, 7, 8]]},
        {"segmentation": [[1, 2], [3, None]]},
        {"category": "the tool's own"},
    ],
)
def test_an_objects_fields_are_stored_as_written(source, dest, fields):
    pack(coco(source, [0], **fields), dest)
    meta = records(dest)["0.jpg"].meta
    assert {name: meta[name][0] for name in fields} == fields
    assert meta["categories"] == ["dog"]


def test_files_are_joined_however_they_spell_a_path(source, dest):
    document = captions(range(2))
    document["images"][0]["file_name"] = "./0.jpg"
    pack([coco(source, range(2)), saved(source / "captions.json", document)], dest)
    assert column(dest, "captions")["0.jpg"] == ["Höhe 0 a", "Höhe 0 b"]


def test_the_folder_with_most_images_is_taken_and_a_tie_is_pointed_out(source, dest, tmp_path):
    coco(source / "val")
    file = coco(source, [0], "instances_val.json")
    assert pack(saved(file, instances(range(6))), dest).warnings == []
    assert column(dest, "boxes") == {f"val/{n}.jpg": box_of(n) for n in range(6)}
    coco(source)
    assert "val/ has files of the same names" in "".join(pack(file, tmp_path / "tie").warnings)


def test_a_name_that_nearly_matches_its_file_is_pointed_out(source, dest):
    document = json.loads(coco(source).read_text())
    document["images"][0]["file_name"] = "0.png"
    summary = pack(saved(source / "instances.json", document), dest, max_skipped=1)
    assert skipped(dest) == {"0.png": "missing"}
    assert "--loose-paths" in "".join(summary.warnings)


def images_only(numbers):
    return {"images": instances(numbers)["images"]}


def without_objects(folder, numbers, name):
    return saved(coco(folder, numbers, name), instances(numbers) | {"annotations": []})


@pytest.mark.parametrize("labels", [None, "none"])
def test_a_file_of_only_negatives_gives_what_one_file_of_all_would(source, tmp_path, labels):
    fields = {"area": 3, "segmentation": [[1, 2, 3, 4, 5, 6]], "keypoints": [1, 2, 2]}
    first = coco(source, range(3), **fields)
    negatives = without_objects(source, [3, 4], "negatives.json")
    whole = saved(source / "all.json", instances(range(3), **fields) | images_only(range(5)))
    options = {"resize": 32, "labels": labels}
    pack(whole, tmp_path / "whole", **options)
    pack([first, negatives], tmp_path / "both", **options)
    pack(first, tmp_path / "appended", **options)
    assert pack(negatives, tmp_path / "appended", append=True).warnings == []
    assert pack(negatives, tmp_path / "appended").status == "up_to_date"
    expected = records(tmp_path / "whole")
    assert (expected["4.jpg"].meta["boxes"], expected["4.jpg"].meta["box_frame"]) == ([], [48, 32])
    assert records(tmp_path / "both") == records(tmp_path / "appended") == expected


def test_an_empty_file_of_a_split_without_objects_stays_unannotated(source, dest):
    pack([coco(source, range(3), "train.json"), without_objects(source, [3], "test.json")], dest)
    pack(without_objects(source, [4], "more.json"), dest, append=True, split_name="test")
    test = shardkit.open_dataset(dest)["test"]
    assert [(r.labels, r.meta.get("boxes")) for r in test] == [(None, None)] * 2


def test_a_file_without_annotations_is_not_taken_for_negatives(source, dest):
    pack(coco(source, range(3)), dest)
    bare = saved(coco(source, [3], "more.json"), images_only([3]))
    with pytest.raises(UsageError, match=r'"annotations": \[\].*--split-name'):
        pack(bare, dest, append=True)
