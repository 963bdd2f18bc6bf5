"""Boxes lie on the pixels that they were drawn on, or nothing is committed."""

import json

import numpy as np
import pytest

import shardkit
from shardkit import ShardkitError, TooManySkipped, UsageError
from shardkit.sources.annotations import run_lengths
from tests.annotations.drawn import coco, column, instances, picture, records, saved, white
from tests.support.inline import pack, skipped
from tests.support.sources import write_tree

BOX = [12, 8, 36, 20]


def one_image(source, data, size=(96, 64), bbox=BOX, **fields):
    write_tree(source, {"0.jpg": data})
    return saved(source / "a.json", instances([0], size, bbox=list(map(int, bbox)), **fields))


def assert_on_the_pixels(dest):
    found = records(dest)
    assert found
    for record in found.values():
        assert record.meta["boxes"] == pytest.approx(white(record.image), abs=1.01)
        assert record.meta.get("box_frame") in (None, [record.width, record.height])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(("size", "resize"), [((96, 64), 32), ((61, 203), 23), ((96, 64), 100)])
def test_boxes_follow_a_resize(source, dest, kind, size, resize):
    summary = pack(one_image(source, picture(BOX, size, kind=kind), size), dest, resize=resize)
    assert_on_the_pixels(dest)
    assert summary.warnings == []
    assert column(dest, "original_size") == {"0.jpg": list(size)}


@pytest.mark.parametrize(
    ("orientation", "size", "resize"),
    [*((turn, (96, 64), 32) for turn in range(2, 9)), (6, (96, 64), None), (8, (64, 64), None)],
)
def test_a_turn_is_followed_or_refused_whichever_way_the_boxes_were_drawn(
    source, tmp_path, orientation, size, resize
):
    data = picture(BOX, size, orientation)
    as_stored = size[::-1] if orientation > 4 else size
    for name, drawn_on, box, way in [
        ("upright", size, BOX, {"drawn_upright": True}),
        ("stored", as_stored, white(data), {"orientation": "keep"}),
    ]:
        file, dest = one_image(source, data, drawn_on, box), tmp_path / name
        if name == "stored" or as_stored == size:
            with pytest.raises(ShardkitError, match="--orientation keep"):
                pack(file, dest, resize=resize)
            assert not (dest / "manifest.json").exists()
        else:
            way = {}  # the size shows which way is up
        pack(file, dest, resize=resize, restart=True, **way)
        assert_on_the_pixels(dest)


def test_an_image_of_another_size_than_annotated_stops_the_pack_or_is_left_out(source, dest):
    file = coco(source)
    write_tree(source, {"2.jpg": picture(BOX, (192, 128))})
    with pytest.raises(TooManySkipped, match="drawn on 96 x 64 pixels, and it has 192 x 128"):
        pack(file, dest, resize=32)
    pack(file, dest, resize=32, max_skipped=1)
    assert skipped(dest) == {"2.jpg": "wrong_size"}
    document = json.loads(file.read_text())
    document["images"][2] |= {"width": 192, "height": 128}
    document["annotations"][2]["bbox"] = BOX
    assert pack(saved(file, document), dest, append=True).packed == 1
    assert_on_the_pixels(dest)


def test_boxes_without_a_stated_size_allow_no_change_of_geometry(source, dest):
    with pytest.raises(UsageError, match=r"which size the boxes of 0\.jpg"):
        pack(one_image(source, picture(BOX), (0, 0)), dest, resize=32)
    file = one_image(source, picture(BOX, orientation=6), (0, 0))
    with pytest.raises(ShardkitError, match="--drawn-upright"):
        pack(file, dest)
    pack(file, dest, drawn_upright=True, restart=True)
    assert_on_the_pixels(dest)


def test_a_list_cannot_add_boxes_that_would_miss_the_datasets_resize(source, dest):
    pack(coco(source), dest, resize=32, labels="none")
    write_tree(source, {"new.jpg": picture(BOX)})
    row = {"path": "new.jpg", "boxes": BOX}
    with pytest.raises(UsageError, match="box_frame"):
        pack(saved(source / "new.jsonl", row), dest, append=True, labels="none")
    pack(
        saved(source / "new.jsonl", row | {"box_frame": [96, 64]}), dest, append=True, labels="none"
    )
    assert_on_the_pixels(dest)


def test_areas_polygons_keypoints_and_run_lengths_follow_too(source, dest):
    mask = np.zeros((64, 96), bool)
    mask[8:28, 12:48] = True
    edges = np.flatnonzero(np.diff(mask.T.ravel()))
    runs = {"size": [64, 96], "counts": np.diff([-1, *edges, mask.size - 1]).tolist()}
    shapes = [[[12, 8, 48, 8, 48, 28.5], [0, 0, 1e1, 2, 4, -2]], runs, None, [[]]]
    document = instances([0], bbox=BOX, area=720, keypoints=[12, 8, 2, 0, 0, 0])
    document["annotations"] = [document["annotations"][0] | {"segmentation": s} for s in shapes]
    write_tree(source, {"0.jpg": picture(BOX)})
    pack(saved(source / "a.json", document), dest, resize=32)
    meta = records(dest)["0.jpg"].meta
    polygons, runs, *others = meta["segmentation"]
    assert (polygons, others) == ([[6, 4, 24, 4, 24, 14.25], [0, 0, 5, 1, 2, -1]], [None, [[]]])
    assert (meta["area"], meta["keypoints"]) == ([180] * 4, [[6, 4, 2, 0, 0, 0]] * 4)
    decoded = np.repeat(np.arange(len(runs["counts"])) % 2, runs["counts"]).reshape(48, 32).T
    assert runs["size"] == [32, 48] and (decoded == mask[::2, ::2]).all()


def test_each_images_polygons_get_its_own_scale_on_each_axis(source, dest):
    shapes = [[[0, 61, 30.5, -2, 7, 0.004]], [[1, 2, 3, 4, 5, 6], [61, 203, 9, 8, 7, 6]]]
    document = {**instances([]), "annotations": []}
    for n, size in enumerate([(61, 203), (20, 30), (96, 64)]):
        write_tree(source, {f"{n}.jpg": picture(BOX, size)})
        document["images"] += instances([n], size)["images"]
        for shape in shapes:
            document["annotations"] += instances([n], segmentation=shape)["annotations"]
    pack(saved(source / "a.json", document), dest, resize=23)
    for record in records(dest).values():
        scale = np.divide((record.width, record.height), record.meta["original_size"])
        assert record.meta["segmentation"] == [
            [(np.reshape(its, (-1, 2)) * scale).round(3).ravel().tolist() for its in shape]
            for shape in shapes
        ]


@pytest.mark.parametrize("shape", [[[1, 2, 3]], {"size": [1, 1], "counts": [1]}, "M 1 2", [1, 2]])
def test_a_segmentation_that_cannot_follow_refuses_the_resize(source, dest, shape):
    file = one_image(source, picture(BOX), segmentation=shape)
    with pytest.raises(UsageError, match=r"segmentation of 0\.jpg"):
        pack(file, dest, resize=32)
    pack(file, dest)
    assert column(dest, "segmentation") == {"0.jpg": [shape]}


def test_run_lengths_as_text_are_those_of_pycocotools():
    # Both texts are what pycocotools 2.0.11 encodes: a disc, and every second pixel of it.
    whole = {
        "size": [40, 60],
        "counts": "[>3Q18J4M2N2N2N2N2O0O2O00000O2O0001N1000001N101N2N2N2N2N3L6Hah0",
    }
    half = {"size": [20, 30], "counts": "]32?6L2N2O0O2O00000001N101N2N4JR6"}
    assert run_lengths.resized(whole, (60, 40), (30, 20)) == half


def test_an_unknown_field_of_numbers_is_pointed_out_under_a_resize(source, dest):
    summary = pack(coco(source, centre=[1.5, 2]), dest, resize=32)
    assert "centre" in "".join(summary.warnings)


def test_boxes_follow_in_a_repack_of_a_view_and_through_unpack(source, dest, tmp_path):
    pack(coco(source, segmentation=[[1, 2, 3, 4, 5, 6]]), dest, resize=48)
    view = shardkit.open_dataset(dest)["train"].select(classes=["owl"])
    assert pack(view, tmp_path / "view", resize=32, meta_columns="boxes").packed == 3
    assert_on_the_pixels(tmp_path / "view")
    listed = shardkit.unpack(dest, tmp_path / "files", list_file=tmp_path / "list.jsonl")
    pack(listed.list_file, tmp_path / "again", **listed.pack_options)
    assert records(tmp_path / "again") == records(dest)
    pack(listed.list_file, tmp_path / "smaller", resize=24, **listed.pack_options)
    assert_on_the_pixels(tmp_path / "smaller")
