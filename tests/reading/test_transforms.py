"""Users' transforms, and the pixel options of the fast path."""

import io
from collections import namedtuple

import numpy as np
import pytest
from PIL import Image

import shardkit
from tests.reading.pictures import FILES, distance

Views = namedtuple("Views", "small size")


@pytest.fixture
def split(pictures):
    return shardkit.open_dataset(pictures)["train"]


def opened(key):
    return Image.open(io.BytesIO(FILES[key])).convert("RGB")


def small(image):
    return np.asarray(image.resize((6, 4)))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_transform_gets_each_whole_image_and_its_results_are_stacked(split, threads):
    def transform(image):
        return {"views": Views(small(image), image.width), "pair": [image.resize((2, 2)), 0.5]}

    (batch,) = split.loader(5, transform=transform, threads=threads)
    views, (tiny, halves) = batch.images["views"], batch.images["pair"]
    assert np.array_equal(views.small, [small(opened(key)) for key in batch.keys])
    assert views.size.tolist() == [opened(key).width for key in batch.keys]
    assert (tiny.shape, halves.tolist(), batch.crop_boxes) == ((5, 2, 2, 3), [0.5] * 5, None)


def test_with_image_size_a_transform_gets_the_fast_crop(split):
    options = {"image_size": 16, "crop": "random", "flip": True}
    (plain,) = split.loader(5, **options)
    (inverted,) = split.loader(5, transform=lambda image: 255 - np.asarray(image), **options)
    assert np.array_equal(inverted.images, 255 - plain.images)
    (told,) = split.loader(5, transform=lambda image: image.info, **options)
    assert np.array_equal(np.transpose(told.images["crop_box"]), plain.crop_boxes)
    assert np.array_equal(told.images["flipped"], plain.flipped)


def test_a_sample_transform_gets_the_record_and_may_give_ragged_results(annotated):
    train = shardkit.open_dataset(annotated)["train"]

    def transform(image, record):
        box = record.meta.get("box", [])
        return small(image), {"box": np.array(box), "listed": box, "record": record}

    (batch,) = train.loader(2, shuffle=False, sample_transform=transform)
    images, targets = batch.images
    assert (images.shape, targets["record"]) == ((2, 4, 6, 3), list(train))
    boxes = [record.meta.get("box", []) for record in train]
    assert [box.tolist() for box in targets["box"]] == targets["listed"] == boxes


def test_an_exception_in_a_transform_names_the_record(split):
    with pytest.raises(shardkit.ShardkitError, match=r"record b/dot\.jpg.*ZeroDivision") as raised:
        list(split.loader(5, transform=lambda image: 1 / (image.width - 1)))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("transform", [np.asarray, lambda i: i, lambda i: i.width > 1 and (1, 2)])
def test_results_that_cannot_be_stacked_are_named(split, transform):
    with pytest.raises(shardkit.UsageError, match=r"for \w/\w+\.jpg but .* for \w/\w+\.jpg"):
        list(split.loader(5, transform=transform))


@pytest.mark.parametrize("more", [{}, {"resize": 30}])
def test_a_batchs_boxes_and_flips_say_where_its_pixels_came_from(split, more):
    flips = set()
    for epoch in range(3):
        options = {"image_size": (20, 24), "crop": "random", "flip": True, "epoch": epoch}
        (batch,) = split.loader(5, **options, **more)
        for row, key in enumerate(batch.keys):
            box = tuple(batch.crop_boxes[row])
            expected = np.asarray(opened(key).resize((24, 20), Image.Resampling.BILINEAR, box))
            assert distance(batch.images[row], expected[:, :: -1 if batch.flipped[row] else 1]) < 2
        flips |= set(batch.flipped)
    assert flips == {False, True}


@pytest.mark.parametrize(
    ("key", "resized", "corner"),
    [("a/wide.jpg", (60, 35), (14, 2)), ("a/tall.jpg", (35, 88), (2, 28))],
)
def test_resize_scales_the_shorter_side_and_then_crops_whole_pixels(split, key, resized, corner):
    (batch,) = split.loader(5, image_size=32, resize=35, interpolation="bicubic")
    whole = opened(key).resize(resized, Image.Resampling.BICUBIC)
    expected = whole.crop((*corner, corner[0] + 32, corner[1] + 32))
    assert distance(batch.images[batch.keys.index(key)], expected) < 0.05


@pytest.mark.parametrize(("dtype", "error"), [(None, 1e-6), (np.float16, 2e-3)])
def test_mean_and_std_give_floats_with_channels_where_asked(split, dtype, error):
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    (plain,) = split.loader(5, image_size=8)
    (batch,) = split.loader(5, image_size=8, mean=mean, std=std, dtype=dtype, channels_first=True)
    assert batch.images.dtype == (dtype or np.float32)
    expected = ((plain.images / 255 - mean) / std).transpose(0, 3, 1, 2)
    assert np.abs(batch.images - expected).max() < error
