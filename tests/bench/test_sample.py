import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.bench import sample as sampling
from shardkit.bench.cases import Case
from shardkit.bench.sample import Sample
from shardkit.bench.with_python import PythonReader


def test_a_smaller_part_lies_within_a_larger_one(sample):
    parts = [set(sample.take(count).keys()) for count in range(1, 700, 7)]
    for count, part, larger in zip(range(1, 641, 7), parts, parts[1:], strict=False):
        assert len(part) == count
        assert part <= larger


@pytest.mark.parametrize(("limit", "value"), [("MOST_IMAGES", 80), ("MOST_BYTES", 80_000)])
def test_the_sample_is_bounded_and_spread(target, monkeypatch, limit, value):
    monkeypatch.setattr(sampling, limit, value)
    sample = Sample(target)
    assert len(sample.rows) == 8
    assert 40 <= sample.images <= 100


def test_raw_files_come_shuffled(sample):
    files = sample.take(640).files()
    assert len(set(files)) == 640
    assert files not in (sorted(files), [f for rows in sample.rows.values() for f in rows.files])


def test_a_part_is_a_split_that_reads_its_own_records_and_no_others(sample, packed):
    part, whole = sample.take(100), shardkit.open_dataset(packed[1])["train"]
    [batch] = part.split().loader(100)
    assert sorted(batch.keys) == sorted(part.keys()) != batch.keys
    assert batch.images == [whole.get(key).image for key in batch.keys]


def test_the_same_decoder_and_pillow_give_pictures_of_the_raw_files(sample):
    part, reader = sample.take(32), PythonReader(sample, 16)
    colours = [Image.open(path).convert("RGB").getcolors(1 << 16) for path, _ in part.files()]
    for same_decoder in (False, True):
        case = Case(reader="python", cache="cold", decode=True, same_decoder=same_decoder)
        for images, places in reader.prepare(case, "raw", part, 2):
            for image, place in zip(images, places, strict=True):
                stored = np.array([colour for _, colour in colours[place]])
                assert image.any()
                assert np.all(image >= stored.min(axis=0) - 2)
                assert np.all(image <= stored.max(axis=0) + 2)
