import struct

import pytest
from PIL import Image, ImageCms

from tests.support import rare_images
from tests.support.awkward import SOF0, SOS, encode, overwrite, segment
from tests.support.image_judges import accepted, decode_in_tensorflow, difference, opened, skipped
from tests.support.rare_images import ink_profile, with_segment

# XResolution as one byte and not a fraction, then ResolutionUnit.
BYTE_DENSITY = (0x011A, 1, 1, 72, 0x0128, 3, 1, 2)


@pytest.mark.parametrize("check", ["decode", "header"])
def test_a_lossless_jpeg_is_converted(picture, check, silence):
    grey = picture.convert("L")
    verdict = accepted(rare_images.lossless_jpeg(grey), check=check)
    assert verdict.note == "converted from lossless JPEG"
    assert difference(verdict.data, grey) < 2
    decode_in_tensorflow(verdict)


def test_a_lossless_jpeg_survives_resizing_and_mending(picture):
    grey = picture.convert("L")
    verdict = accepted(rare_images.lossless_jpeg(grey)[:-2], resize=12)
    assert difference(verdict.data, grey.resize((16, 12))) < 3


def test_an_arithmetic_jpeg_is_converted_unless_it_may_be_cut():
    source = rare_images.arithmetic_jpeg()
    verdict = accepted(source)
    assert verdict.note == "converted from arithmetic JPEG"
    assert difference(verdict.data, opened(source)) < 2
    assert skipped(source[:-2]).reason == "truncated"


def test_a_rare_chroma_layout_is_converted(silence):
    source = rare_images.rarely_sampled_jpeg()
    verdict = accepted(source)
    assert verdict.note == "converted from rare subsampling"
    assert difference(verdict.data, opened(source)) < 8
    decode_in_tensorflow(verdict)
    half = source[: len(source) // 2] + b"\xff\xd9"
    assert skipped(half).reason == "damaged"


@pytest.mark.parametrize(("offset", "byte"), [(4, 12), (1, 0xC5), (1, 0xCB)])
def test_12_bit_and_hierarchical_jpegs_are_unsupported(files, offset, byte):
    jpeg = files["ok_baseline"]
    changed = overwrite(jpeg, segment(jpeg, SOF0)[0] + offset, bytes([byte]))
    assert skipped(changed, check="header", salvage=True).reason == "unsupported"


@pytest.mark.parametrize(
    ("marker", "payload"),
    [
        (0xE0, b"JFIF\0"),
        (0xEE, b"Adobe"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0II*\0\x08\0\0\0\0\0\0\0\0\0"),
        (0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
        (0xE1, b"Exif\0\0II*\0\x08\0\0\0\x05\0"),
        (0xE1, b"Exif\0\0MM*\0\0\0\0\x08"),
        (0xE1, b"Exif\0\0II*\0" + struct.pack("<IH" + "HHII" * 2 + "I", 8, 2, *BYTE_DENSITY, 0)),
    ],
)
def test_metadata_that_upsets_pillow_is_dropped(files, marker, payload, silence):
    source = with_segment(files["ok_baseline"], marker, payload)
    with pytest.raises((OSError, UserWarning)):
        opened(source)
    verdict = accepted(source, check="header")
    assert verdict.note == "mended: faulty metadata"
    assert difference(verdict.data, opened(files["ok_baseline"])) == 0
    decode_in_tensorflow(verdict)


def test_zeroed_scan_parameters_are_mended(files, silence):
    jpeg = files["ok_baseline"]
    verdict = accepted(overwrite(jpeg, segment(jpeg, SOS)[1] - 3, bytes(3)))
    assert (verdict.data, verdict.note) == (jpeg, "mended: wrong scan parameters")
    decode_in_tensorflow(verdict)


def test_a_thumbnail_in_the_metadata_does_not_stand_in_for_the_picture(files):
    source = with_segment(files["ok_baseline"], 0xE5, files["ok_1x1"])
    assert accepted(source)[1:5] == (160, 120, 3, None)
    assert skipped(source[:-500], check="header").reason == "truncated"


def test_cmyk_is_converted_through_its_profile():
    magenta = Image.new("CMYK", (16, 16), (0, 100, 0, 0))
    profile = rare_images.ink_profile()
    for kind in ("JPEG", "TIFF"):
        image = opened(accepted(encode(magenta, kind, icc_profile=profile)).data)
        red, green, blue = image.getpixel((8, 8))
        assert max(red, green, blue) - min(red, green, blue) <= 2 and 100 < red < 200
        assert "icc_profile" not in image.info


def test_cmyk_with_an_unusable_profile_is_converted_without_it():
    magenta = Image.new("CMYK", (16, 16), (0, 100, 0, 0))
    assert difference(accepted(encode(magenta, icc_profile=b"junk" * 50)).data, magenta) < 2


def test_a_colour_profile_survives_re_encoding(picture):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for kind in ("JPEG", "PNG"):
        verdict = accepted(encode(picture, kind, icc_profile=profile), resize=60)
        assert opened(verdict.data).info["icc_profile"] == profile


def test_a_header_that_claims_more_than_the_file_can_hold_is_not_decoded(files):
    jpeg = files["ok_progressive"]
    claim = overwrite(jpeg, segment(jpeg, 0xC2)[0] + 5, struct.pack(">HH", 20000, 20000))
    assert skipped(claim, check="header").reason == "truncated"


def with_profile_chunks(jpeg, chunks):
    for number, total, part in reversed(chunks):
        jpeg = with_segment(jpeg, 0xE2, b"ICC_PROFILE\0" + bytes((number, total)) + part)
    return jpeg


HEAD, TAIL = ink_profile()[:300], ink_profile()[300:]


@pytest.mark.parametrize(
    ("chunks", "profile"),
    [
        ([(0, 0, HEAD + TAIL)], HEAD + TAIL),
        ([(0, 2, HEAD), (1, 2, TAIL)], HEAD + TAIL),
        ([(1, 1, HEAD), (1, 1, TAIL)], HEAD + TAIL),
        ([(2, 3, TAIL), (1, 2, HEAD)], HEAD + TAIL),
        ([(1, 1, HEAD + TAIL)] * 2, HEAD + TAIL),
        ([(1, 2, HEAD)], None),
        ([(2, 2, TAIL)], None),
        ([(1, 1, b"")], None),
    ],
    ids=["zero", "from 0", "all 1", "totals", "twice", "no last", "no first", "empty"],
)
@pytest.mark.parametrize("cut", [None, -2])
def test_bad_profile_chunks_are_renumbered_or_dropped(files, chunks, profile, cut, silence):
    verdict = accepted(with_profile_chunks(files["ok_baseline"], chunks)[:cut])
    assert verdict.note == "mended: faulty metadata" + ", mended: missing end marker" * bool(cut)
    assert opened(verdict.data).info.get("icc_profile") == profile
    assert difference(verdict.data, opened(files["ok_baseline"])) == 0
    decode_in_tensorflow(verdict)


def test_a_renumbered_profile_decides_the_colours(files):
    sound, faulty = (
        accepted(with_profile_chunks(files["cmyk"], [(first, 2, HEAD), (first + 1, 2, TAIL)]))
        for first in (1, 0)
    )
    assert faulty.data == sound.data != accepted(files["cmyk"]).data


def test_a_bad_profile_does_not_hide_real_damage(files):
    verdict = skipped(with_profile_chunks(files["scan_zeroed"], [(1, 2, HEAD)]))
    assert verdict == skipped(files["scan_zeroed"])
