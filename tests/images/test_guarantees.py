import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import get_args

import pytest
from PIL import Image, ImageFile

from shardkit.images import Accepted, ImageRules, codec_versions, judge, judging, libjpeg
from shardkit.images.verdicts import Reason
from tests.support import awkward, rare_images
from tests.support.image_judges import accepted, decode_in_tensorflow, skipped


def seeds():
    small = awkward.picture().resize((40, 30))
    yield from awkward.valid_jpegs(small)
    yield from awkward.four_channel_jpegs(small)
    yield from list(awkward.oriented_jpegs(small))[::5]
    yield from awkward.other_formats(small)
    yield "lzw", awkward.encode(small, "TIFF", compression="tiff_lzw")
    yield "netpbm", awkward.encode(small, "PPM")
    yield "lossless", rare_images.lossless_jpeg(small.convert("L"))
    yield "arithmetic", rare_images.arithmetic_jpeg()


def mutants(data, seed, count):
    """Yield copies with a few bytes changed, dropped or added, mostly in the header."""
    rng = random.Random(seed)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(min(len(mutant), rng.choice([40, 200, 700, len(mutant)])))
            byte = rng.choice([0, 1, 0xFF, rng.randrange(0xC0, 0x100), rng.randrange(256)])
            mutant[at : at + rng.choice([0, 1, 1, 1, 2])] = bytes([byte] * rng.choice([0, 1, 1, 1]))
        yield bytes(mutant)


SEEDS = dict(seeds())
LIMIT = 100_000


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("name", SEEDS)
def test_a_mutated_file_is_skipped_or_decodes_without_a_warning(name, silence):
    choices = [{}, {"salvage": True}, {"resize": 20}]
    for number, mutant in enumerate(mutants(SEEDS[name], name, 240)):
        rules = {"max_pixels": LIMIT, **choices[number % 3]}
        verdict = judge(mutant, ImageRules(**rules))
        if isinstance(verdict, Accepted):
            decode_in_tensorflow(accepted(mutant, **rules))
        else:
            assert verdict.reason in get_args(Reason) and verdict.detail.isprintable()


@pytest.mark.parametrize(
    "name", ["ok_baseline.jpg", "ok_progressive.jpg", "exif_orientation_1.jpg"]
)
def test_the_fast_path_never_changes_a_verdict(name, monkeypatch):
    rules = ImageRules(max_pixels=LIMIT)
    files = list(mutants(SEEDS[name], 0, 1500))
    fast = [judge(data, rules) for data in files]
    monkeypatch.setattr(judging, "match_common_header", lambda data: None)
    monkeypatch.setattr(judging, "match_behind_metadata", lambda data: None)
    assert fast == [judge(data, rules) for data in files]


def test_threads_agree_and_leave_the_hosts_settings_alone(files, monkeypatch):
    rules = ImageRules(resize=50)
    expected = [judge(data, rules) for data in files.values()]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda data: judge(data, rules), [*files.values()] * 4)) == expected * 4
        )
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (10, True)
    assert warnings.filters == filters


def test_running_out_of_memory_is_not_blamed_on_the_image(files, monkeypatch):
    def no_memory_in_libjpeg(*args, **kwargs):
        raise ValueError("Insufficient memory (case 4)")

    def no_memory(*args):
        raise MemoryError

    monkeypatch.setattr(libjpeg, "decode_jpeg", no_memory_in_libjpeg)
    monkeypatch.setattr(Image.core, "new", no_memory)
    for name in ("cmyk", "is_png"):
        with pytest.raises(MemoryError):
            judge(files[name], ImageRules())
    assert skipped(files["not_html"]).reason == "not_an_image"


def test_jpegs_are_checked_turned_and_resized_without_loading_pillow(files):
    script = (
        "import sys; from shardkit.images import *; data = sys.stdin.buffer.read();"
        "print(judge(data, ImageRules(resize=50)).note, codec_versions(), 'PIL' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], input=files["exif_orientation_6"], capture_output=True
    )
    assert result.stdout.decode() == f"turned upright, resized {codec_versions()} False\n"


def test_codec_versions_are_those_in_use():
    assert codec_versions() == {"pillow": Image.__version__, "simplejpeg": version("simplejpeg")}
