import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from shardkit.images import ImageRules, judge
from shardkit.images.resample import shrink
from tests.support import rare_images
from tests.support.awkward import encode, overwrite
from tests.support.image_judges import accepted, decode_in_tensorflow, difference, opened, skipped


@given(st.data(), st.integers(1, 900), st.integers(1, 200), st.sampled_from([1, 3]))
def test_shrinking_agrees_with_pillows_bicubic_filter(data, height, width, channels):
    size = data.draw(st.integers(1, width)), data.draw(st.integers(1, height))
    # Away from black and white, since Pillow clips between its two passes.
    pixels = np.random.default_rng(0).integers(40, 216, (height, width, channels), np.uint8)
    planes = shrink(pixels, size, (width, height), halve_chroma=False)
    for channel, plane in enumerate(planes):
        expected = Image.fromarray(pixels[:, :, channel]).resize(size, Image.Resampling.BICUBIC)
        assert np.abs(plane.astype(int) - np.asarray(expected)).max() <= 2


@pytest.mark.parametrize("side", [64, 65])
@pytest.mark.parametrize("edge", [np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]])
def test_a_line_at_any_edge_keeps_its_colour(side, edge):
    pixels = np.full((side, side, 3), 100, np.uint8)
    pixels[edge] = 100, 200, 0
    _, blue, red = shrink(pixels, (62, 62), (side, side), halve_chroma=True)
    assert blue[edge].min() > 135
    assert red[edge].max() < 65
    assert (blue[5:-5, 5:-5] == 100).all()


def test_an_extreme_shrink_gives_no_line_more_than_its_share():
    for row in range(1490, 1510):
        pixels = np.full((3000, 1, 1), 100, np.uint8)
        pixels[row] = 255
        assert shrink(pixels, (1, 1), (1, 3000), halve_chroma=False)[0].item() == 100


@pytest.mark.parametrize("name", ["ok_444", "ok_progressive", "ok_grey", "ok_rgb_colourspace"])
@pytest.mark.parametrize(("resize", "size"), [(119, (159, 119)), (60, (80, 60)), (35, (47, 35))])
def test_the_shorter_side_is_brought_down_and_the_picture_stays(files, name, resize, size, silence):
    verdict = accepted(files[name], resize=resize)
    assert verdict.note == "resized"
    expected = opened(files[name]).resize(size)
    by_pillow = difference(encode(expected, quality=95), expected)
    assert difference(verdict.data, expected) < by_pillow + 1.5
    decode_in_tensorflow(verdict)


@pytest.mark.parametrize("size", [(333, 501), (501, 333), (1001, 999), (40, 2001)])
@pytest.mark.parametrize("resize", [1, 2, 3, 16, 17, 33])
def test_odd_sizes_keep_their_place_and_their_edges(picture, size, resize):
    source = encode(picture.filter(ImageFilter.GaussianBlur(6)).resize(size), quality=95)
    verdict = accepted(source, resize=resize)
    assert min(verdict.width, verdict.height) == resize
    expected = opened(source).resize((verdict.width, verdict.height))
    error = np.asarray(opened(verdict.data).convert("L"), int) - np.asarray(expected.convert("L"))
    assert np.abs(error).max() <= 10
    if resize >= 16:  # Below that, halved chroma cannot show the colours.
        assert difference(verdict.data, expected) < 8


def test_detail_too_fine_for_the_new_size_does_not_alias():
    stripes = np.tile(np.uint8([0, 0, 255]), (300, 200))
    data = accepted(encode(Image.fromarray(stripes).convert("RGB"), quality=98), resize=140).data
    assert np.asarray(opened(data))[:, 4:-4].std() < 15


@pytest.mark.parametrize("resize", [120, 121, 10_000])
def test_an_image_that_is_small_enough_keeps_its_bytes(files, resize):
    assert accepted(files["ok_baseline"], resize=resize).note is None
    assert accepted(files["is_png"], resize=resize)[1:5] == (160, 120, 3, "converted from PNG")


@pytest.mark.parametrize("name", ["ok_baseline", "ok_mpo", "cmyk", "is_png", "is_gif", "is_webp"])
def test_the_pixel_limit_is_exact_and_names_its_flag(files, name):
    accepted(files[name], max_pixels=160 * 120)
    verdict = skipped(files[name], max_pixels=160 * 120 - 1, salvage=True, resize=10)
    assert verdict.reason == "too_large" and "--max-image-pixels" in verdict.detail


@pytest.mark.parametrize("side", [30_000, 60_000])
def test_a_bomb_is_skipped_for_its_header_and_not_for_its_missing_pixels(files, side):
    png = rare_images.rgb_png(side, side, 8, [])
    gif = overwrite(files["is_gif"], 6, struct.pack("<HH", side, side))
    bmp = overwrite(files["is_bmp"], 18, struct.pack("<II", side, side))
    assert {skipped(bomb).reason for bomb in (png, gif, bmp)} == {"too_large"}


def test_a_side_that_jpeg_cannot_hold_needs_resize():
    strip = encode(Image.new("L", (65_501, 2)), "PNG")
    assert "--resize" in skipped(strip).detail
    assert accepted(strip, resize=1)[1:3] == (32_751, 1)


def test_a_200_megapixel_photo_is_halved_because_tensorflow_refuses_it():
    import tensorflow as tf

    photo = rare_images.flat_jpeg(16_320, 12_240)
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.io.decode_and_crop_jpeg(photo, [0, 0, 8, 8])
    verdict = judge(photo, ImageRules())
    assert verdict[1:5] == (8160, 6120, 3, "shrunk to fit decoders")
    assert (tf.io.decode_and_crop_jpeg(verdict.data, [0, 0, 8, 8]).numpy() == 128).all()
