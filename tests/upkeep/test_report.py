import base64
import io
import re
from dataclasses import replace

import pytest
from PIL import Image

import shardkit
from shardkit.format.manifest import Manifest
from shardkit.upkeep import report
from tests.support.inline import pack
from tests.support.sources import jpeg, write_tree


@pytest.fixture
def out(tmp_path):
    return tmp_path / "page.html"


def test_a_picture_is_shown_as_training_sees_it(source, dest, out):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.new("RGB", (800, 400)).save(buffer, "JPEG", exif=exif)
    write_tree(source, {"turned.jpg": buffer.getvalue()})
    pack(source, dest, orientation="keep")
    shardkit.report(dest, out)
    (data,) = re.findall(r'base64,([^"]+)', out.read_text(encoding="utf-8"))
    thumbnail = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (thumbnail.size, dict(thumbnail.getexif())) == ((200, 100), {})


def test_a_lost_shard_costs_only_its_pictures(packed, out):
    (packed / "val-00000.tfrecord").unlink()
    shardkit.report(packed, out)
    assert out.read_text(encoding="utf-8").count("damaged: run shardkit verify") == 6


def test_many_classes_and_noisy_pictures_stay_within_a_few_megabytes(source, dest, out):
    names = [f"{split}/{'c' * 200}{n}/{n}.jpg" for n in range(700) for split in ("train", "val")]
    write_tree(source, {name: jpeg(n % 3, 200, 200) for n, name in enumerate(names)})
    pack(source, dest, check="header")
    shardkit.report(dest, out)
    assert out.stat().st_size < 3_500_000


def test_a_large_dataset_is_sampled_and_the_page_says_so(packed, out, monkeypatch):
    monkeypatch.setattr(report, "MAX_RECORDS", 20)
    shardkit.report(packed, out)
    assert re.search(r"sample of\s+1[67] records", out.read_text(encoding="utf-8"))


@pytest.mark.parametrize("records", [10, 1200, 40_000])
def test_the_sample_is_bounded_and_keeps_a_small_split_whole(packed, records):
    manifest = Manifest.decode((packed / "manifest.json").read_bytes(), "")
    shard = manifest.splits["val"][0]._replace(records=records)
    chosen = report._sample(
        replace(manifest, splits={"train": [shard] * 99_999, "val": [shard] * 8})
    )
    shards = sum(map(len, chosen.values()))
    assert chosen["val"] == list(range(8))
    assert shards == min(report.MAX_SHARDS, report.MAX_RECORDS // records)


def test_a_dataset_in_a_bucket_gets_its_page_there(gcs, uploaded):
    shardkit.report(uploaded, f"{uploaded}/report.html", anonymous=True)
    assert gcs.get("bucket", "out/report.html").count(b"<img ") == 12
