import sys

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from shardkit import ShardkitError
from shardkit.images import require_heic
from tests.support.awkward import ORIENTATION_TAG, STORED_AS, encode, overwrite
from tests.support.image_judges import accepted, difference, skipped
from tests.support.rare_images import heic, rgb_png


@pytest.mark.parametrize(
    ("mode", "kind", "channels"),
    [
        ("1", "PNG", 1),
        ("L", "PNG", 1),
        ("LA", "PNG", 1),
        ("1", "TIFF", 1),
        ("CMYK", "TIFF", 3),
        ("LAB", "TIFF", 3),
        ("RGB", "AVIF", 3),
        ("1", "PPM", 1),
        ("L", "PPM", 1),
        ("RGB", "PPM", 3),
    ],
)
def test_each_mode_becomes_grey_or_colour_that_looks_the_same(picture, mode, kind, channels):
    image = picture.convert(mode)
    verdict = accepted(encode(image, kind))
    assert verdict.channels == channels
    assert difference(verdict.data, image) < (8 if kind == "AVIF" else 4)


@pytest.mark.parametrize(
    ("mode", "kind", "key"),
    [
        ("P", "PNG", 0),
        ("P", "PNG", b"\0"),
        ("P", "GIF", 0),
        ("L", "PNG", 0),
        ("RGB", "PNG", (0,) * 3),
    ],
)
def test_a_transparent_colour_becomes_white(mode, kind, key):
    black = Image.new("RGB", (16, 16)).convert(mode)
    data = accepted(encode(black, kind, transparency=key)).data
    assert difference(data, Image.new("RGB", (16, 16), "white")) == 0


def test_16_bit_colour_is_noticed_although_pillow_opens_it_as_8_bit(picture):
    rows = [row.tobytes() for row in (np.asarray(picture, np.uint16) * 257).astype(">u2")]
    deep = rgb_png(*picture.size, 16, rows)
    assert skipped(deep).reason == "high_bit_depth"
    assert difference(accepted(deep, salvage=True).data, picture) < 4


@pytest.mark.parametrize(("dtype", "top"), [("u2", 65535), ("i4", 100_000), ("f4", 1.0)])
def test_salvage_scales_a_deep_tiff_to_the_full_8_bits(dtype, top):
    ramp = Image.linear_gradient("L")
    deep = encode(Image.fromarray((np.asarray(ramp) / 255 * top).astype(dtype)), "TIFF")
    assert skipped(deep).reason == "high_bit_depth"
    assert difference(accepted(deep, salvage=True).data, ramp) < 1


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "WEBP"])
def test_further_frames_are_never_dropped_unasked(picture, kind):
    frames = encode(picture, kind, save_all=True, append_images=[picture.rotate(180)], lossless=1)
    assert skipped(frames).reason == "multiple_frames"
    assert difference(accepted(frames, salvage=True).data, picture) < 4


def test_a_tiff_preview_is_not_a_second_page(picture):
    preview = picture.reduce(4)
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[254] = 1
    preview.encoderinfo = {"tiffinfo": tags}
    tiff = encode(picture, "TIFF", save_all=True, append_images=[preview])
    assert difference(accepted(tiff).data, picture) < 4


def test_a_png_checksum_is_believed(files):
    png = files["is_png"]
    wrong = overwrite(png, len(png) - 16, bytes(4))
    assert skipped(wrong).reason == "damaged"
    assert accepted(wrong, salvage=True).data == accepted(png).data


@pytest.mark.parametrize("name", ["is_png", "is_gif", "is_bmp", "is_webp", "is_tiff"])
def test_half_a_file_is_skipped_even_by_salvage(files, name):
    half = files[name][: len(files[name]) // 2]
    assert skipped(half, salvage=True).reason in ("truncated", "damaged")


def test_unreadable_exif_does_not_cost_a_png(picture):
    assert accepted(encode(picture, "PNG", exif=b"Exif\0\0nonsense")).note == "converted from PNG"


@pytest.mark.parametrize(
    ("start", "reason", "hint"),
    [
        (b"\0\0\0\x18ftypheic", "unsupported", "HEIC"),
        (b"P7\nWIDTH 1\n", "unsupported", "PAM"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not_an_image", "git lfs pull"),
        (b"\x1b[2J", "not_an_image", "1b 5b 32 4a"),
    ],
)
def test_the_detail_says_what_the_file_really_is(start, reason, hint, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    verdict = skipped(start + b"padding")
    assert verdict.reason == reason and hint in verdict.detail


def test_quality_trades_bytes_for_error(picture, files):
    low, high = (accepted(files["is_png"], quality=quality).data for quality in (30, 95))
    assert len(low) < len(high) and difference(low, picture) > difference(high, picture)


@pytest.mark.parametrize(
    ("order", "photometric", "shade"), [("<", 1, 51), (">", 1, 51), ("<", 0, 204)]
)
def test_a_deep_tiff_is_not_salvaged_as_its_negative(order, photometric, shade):
    image = Image.fromarray(np.full((16, 16), 51 * 257, order + "u2"))
    verdict = accepted(encode(image, "TIFF", tiffinfo={262: photometric}), salvage=True)
    assert difference(verdict.data, Image.new("L", (16, 16), shade)) < 1


@pytest.mark.parametrize(
    ("data", "shade"),
    [
        (b"P1 2 2 0 0 0 0", 255),
        (b"P2\n# a comment\n2 2\n15\n3 3 3 3\n", 51),
        (b"P3 1 1 255 51 51 51\n", 51),
        (b"P5 2 2 100\n" + bytes([20] * 4), 51),
        (b"P6 1 1 255\n333\n", 51),
    ],
)
def test_netpbm_samples_are_scaled_by_the_files_maximum(data, shade):
    verdict = accepted(data)
    assert verdict.note == "converted from Netpbm"
    assert difference(verdict.data, Image.new("L", verdict[1:3], shade)) == 0


@pytest.mark.parametrize("top", [1000, 65535])
@pytest.mark.parametrize(("magic", "channels"), [(b"P5", 1), (b"P6", 3)])
def test_a_deep_netpbm_is_scaled_only_by_salvage(magic, channels, top):
    deep = b"%b 4 4 %d\n" % (magic, top) + (top // 5).to_bytes(2) * 16 * channels
    assert skipped(deep).reason == "high_bit_depth"
    assert difference(accepted(deep, salvage=True).data, Image.new("L", (4, 4), 51)) == 0


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_a_netpbm_with_less_or_more_than_one_picture_is_skipped(picture, mode):
    data = encode(picture.crop((0, 0, 21, 10)).convert(mode), "PPM")
    assert skipped(data[:-1], salvage=True).reason == "truncated"
    assert skipped(data * 2).reason == "multiple_frames"
    assert accepted(data * 2, salvage=True).data == accepted(data).data


def test_an_avif_under_the_general_heif_brand_is_not_taken_for_heic(picture):
    avif = encode(picture, "AVIF")
    assert accepted(overwrite(avif, 8, b"mif1")) == accepted(avif)


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_a_heic_is_turned_upright_once(picture, orientation, silence):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    stored = picture.transpose(STORED_AS[orientation]) if orientation > 1 else picture
    verdict = accepted(heic(stored, exif=exif.tobytes()))
    assert verdict.note == "converted from HEIC"
    assert difference(verdict.data, picture) < 8
    assert "HEIF" not in Image.OPEN


def test_a_heic_loses_no_depth_frame_or_ending_unasked(picture, silence):
    ramp = Image.linear_gradient("L")
    deep = heic(Image.fromarray(np.asarray(ramp, np.uint16) * 257))
    assert skipped(deep).reason == "high_bit_depth"
    assert difference(accepted(deep, salvage=True).data, ramp) < 2
    burst = heic(picture, ramp)
    assert skipped(burst).reason == "multiple_frames"
    assert difference(accepted(burst, salvage=True).data, picture) < 8
    whole = heic(picture)
    for length in (30, len(whole) // 2, len(whole) - 20):
        assert skipped(whole[:length], salvage=True).reason in ("truncated", "damaged")
    assert skipped(whole, max_pixels=100).reason == "too_large"


def test_without_the_extra_a_heic_names_it(picture, monkeypatch):
    data = heic(picture)
    require_heic()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    verdict = skipped(data)
    assert verdict.reason == "unsupported" and "pip install '.[heic]'" in verdict.detail
    with pytest.raises(ShardkitError, match=r"pip install '.\[heic\]'"):
        require_heic()
