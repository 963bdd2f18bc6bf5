"""What the loader is promised, with the kernel and without it."""

import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from shardkit.loading.pixels import Target, decode_into, decode_whole, with_pillow
from tests.pixels.jpegs import KINDS, scene
from tests.support import awkward, rare_images

pytestmark = pytest.mark.usefixtures("either_decoder")

JPEG = KINDS["420"]((130, 90), 90)


def decoded(jpegs, box, target, mirrored=False):
    out, boxes = target.empty(len(jpegs)), np.tile(np.array(box, float), (len(jpegs), 1))
    return out, decode_into(out, jpegs, boxes, np.full(len(jpegs), mirrored), target)


def plainly(jpeg):
    return JpegImageFile(io.BytesIO(jpeg)).convert("RGB")


@pytest.mark.parametrize("name", ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"])
def test_exact_is_pillows_resize_of_the_whole_decode(name):
    box = (10.5, 3.25, 120, 88)
    out, failures = decoded([JPEG], box, Target(12, 20, name, exact=True), mirrored=True)
    expected = plainly(JPEG).resize((20, 12), Image.Resampling[name.upper()], box)
    assert failures == {}
    np.testing.assert_array_equal(out[0], np.asarray(expected)[:, ::-1])


def test_otherwise_a_large_box_is_decoded_at_a_reduced_size():
    out, _ = decoded([JPEG], (4, 0, 92, 88), Target(20, 20))
    quarter = Image.open(io.BytesIO(JPEG))
    quarter.draft("RGB", (130 // 4, 90 // 4))
    expected = quarter.resize((20, 20), Image.Resampling.BILINEAR, (1, 0, 23, 22))
    np.testing.assert_array_equal(out[0], expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("channels_first", [False, True])
def test_floats_are_normalised_for_each_channel(dtype, channels_first):
    mean, std = (0.1, 0.5, 0.9), (0.2, 0.3, 0.4)
    target = Target(90, 130, channels_first=channels_first, dtype=dtype, mean=mean, std=std)
    out, _ = decoded([JPEG], (0, 0, 130, 90), target)
    expected = (np.asarray(plainly(JPEG)) / 255 - mean) / std
    assert out.dtype == dtype
    found = out[0].transpose(1, 2, 0) if channels_first else out[0]
    np.testing.assert_allclose(found, expected, atol=4 * np.finfo(dtype).eps)


@pytest.mark.filterwarnings("ignore")
def test_awkward_files_decode_or_fail_as_with_pillow():
    files = dict(awkward.samples())
    del files["ok_1x1.jpg"], files["header_claims_30000x30000.jpg"]  # too small, and too slow
    files["arithmetic"] = rare_images.arithmetic_jpeg()
    files["lossless"] = rare_images.lossless_jpeg(scene(16, 16).convert("L"))
    out, failures = decoded(list(files.values()), (0, 0, 16, 16), Target(16, 16))
    for row, (name, data) in enumerate(files.items()):
        try:
            expected = plainly(data)
        except (OSError, SyntaxError) as error:
            assert failures[row] == str(error), name
            with pytest.raises(ValueError):
                decode_whole(data)
        else:
            assert row not in failures, name
            np.testing.assert_array_equal(out[row], expected.crop((0, 0, 16, 16)), name)
            np.testing.assert_array_equal(decode_whole(data), expected, name)


@pytest.mark.parametrize(
    "box", [(0, 0, 131, 90), (0, -1, 9, 9), (5, 5, 5, 9), (0, 9, 9, 0), (0, 0, math.nan, 9)]
)
def test_a_box_that_is_not_within_the_image_is_a_failure(box):
    assert "is not within its 130 x 90 pixels" in decoded([JPEG], box, Target(4, 4))[1][0]


def test_a_whole_image_is_rgb_keeps_its_tags_and_may_be_large(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    exif = Image.Exif()
    exif[awkward.ORIENTATION_TAG] = 6
    image = decode_whole(awkward.encode(scene(30, 20).convert("L"), exif=exif))
    assert (image.mode, image.size, dict(image.getexif())) == ("RGB", (30, 20), dict(exif))


@pytest.mark.parametrize("either_decoder", ["kernel"], indirect=True)
def test_a_built_kernel_decodes_without_pillow(monkeypatch):
    jpeg = KINDS["420"]((8, 8), 50)
    monkeypatch.delattr(with_pillow, "decode_into")
    monkeypatch.setattr(JpegImageFile, "load", None)
    assert decoded([jpeg], (0, 0, 8, 8), Target(4, 4))[1] == {}
    assert decode_whole(jpeg).size == (8, 8)


def test_threads_do_not_disturb_each_other():
    def run(kind):
        return decoded([KINDS[kind]((130, 90), 90)] * 8, (9, 9, 120, 80), Target(64, 64))[0]

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(run, KINDS)), list(map(run, KINDS)))
