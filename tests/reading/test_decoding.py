import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL.JpegImagePlugin import JpegImageFile

import shardkit
from shardkit.loading.crops import Crop
from shardkit.loading.options import Options
from shardkit.loading.pixels import Target, with_pillow
from tests.reading.pictures import FILES, centre, distance
from tests.support import inline
from tests.support.sources import jpeg, write_tree

SIDES = st.integers(1, 5000)


def by_key(batches):
    return {
        k: image for batch in batches for k, image in zip(batch.keys, batch.images, strict=True)
    }


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_centre_crop_is_pillows(pictures, threads):
    train = shardkit.open_dataset(pictures)["train"]
    batches = list(train.loader(3, remainder="pad", image_size=(24, 32), threads=threads))
    assert [(b.images.shape, b.images.dtype) for b in batches] == [((3, 24, 32, 3), np.uint8)] * 2
    images = by_key(batches)
    assert max(distance(images[key], centre(key, 24, 32)) for key in FILES) < 3


def test_a_large_picture_is_decoded_small(monkeypatch):
    sizes, resize = [], JpegImageFile.resize
    monkeypatch.setattr(JpegImageFile, "resize", lambda *a: sizes.append(a[0].size) or resize(*a))
    target = Target(48, 48)
    for side in (400, 100):
        with_pillow.decode_into(
            target.empty(1)[0], FILES["a/wide.jpg"], [0, 0, side, side], False, target
        )
    assert sizes == [(88, 51), (351, 202)]


@given(SIDES, SIDES, SIDES, st.sampled_from(["center", "random"]), st.floats(0.001, 1))
def test_boxes_lie_inside_the_image(width, height, side, kind, area):
    crop = Crop.of(Options(1, image_size=(side, 224), crop=kind, crop_area=area, flip=True))
    boxes, _ = crop.boxes_of(np.arange(50), np.full(50, width), np.full(50, height), 1)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] - boxes[:, :2] >= 1).all()
    assert (boxes[:, 2:] <= (width, height)).all()


def test_crop_area_gives_imagenets_evaluation_crop():
    crop = Crop.of(Options(1, image_size=224, crop_area=0.875**2))
    boxes, mirrored = crop.boxes_of(np.arange(1), np.array([400]), np.array([256]), 1)
    assert (boxes.tolist(), mirrored.tolist()) == ([[88, 16, 312, 240]], [False])


def test_random_crops_and_flips_depend_on_the_epoch_and_not_on_the_layout(pictures):
    train = shardkit.open_dataset(pictures)["train"]

    def wide(size, epoch):
        options = {"image_size": 16, "crop": "random", "flip": True, "remainder": "pad"}
        return by_key(train.loader(size, epoch=epoch, **options))["a/wide.jpg"]

    epochs = [wide(5, epoch) for epoch in range(20)]
    assert np.array_equal(wide(2, 3), epochs[3])
    assert len({image.tobytes() for image in epochs}) == 20
    assert 4 < sum(image[8, 0, 0] > image[8, -1, 0] for image in epochs) < 16


def test_state_counts_batches_given_and_not_those_decoded_ahead(train):
    loader = train.loader(4, image_size=8, crop="random")
    batches = iter(loader)
    next(batches)
    state, second = loader.state_dict(), next(batches)
    loader.load_state_dict(state)
    assert np.array_equal(next(iter(loader)).images, second.images)


def test_a_record_that_does_not_decode_is_named(source, dest):
    write_tree(source, {"a/cut.jpg": jpeg(0, 64, 64)[:1200] + b"\xff\xc4\x00\x03\xff\xff\xd9"})
    inline.pack(source, dest, check="header")
    with pytest.raises(shardkit.ShardkitError, match=r"a/cut\.jpg does not decode.*--check decode"):
        list(shardkit.open_dataset(dest)["train"].loader(1, image_size=8))
