import io
import re
from pathlib import Path

import grain
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import shardkit
from shardkit.format.manifest import Manifest
from shardkit.format.tfds import LABELS, tfds_files
from tests.reading.pictures import FILES, distance
from tests.support import inline
from tests.support.sources import write_tree


def examples(path, split):
    dataset = tfds.builder_from_directory(path).as_dataset(split=split)
    return {example["image/filename"].decode(): example for example in tfds.as_numpy(dataset)}


def test_tfds_has_the_class_names_and_slices_after_an_append(uneven, train):
    info = tfds.builder_from_directory(uneven).info
    names = info.features["image/class/label"].names
    assert (names, info.splits["train"].num_examples) == (["cat", "dog", "owl", "ant"], 103)
    found = examples(uneven, "train[80:100]")
    assert sorted(found) == sorted(train[n].key for n in range(80, 100))
    assert all(key.startswith(names[e["image/class/label"]]) for key, e in found.items())


def test_tfds_decodes_grey_and_colour_as_supervised_pairs(pictures):
    pairs = tfds.builder_from_directory(pictures).as_dataset(split="train", as_supervised=True)
    records = shardkit.open_dataset(pictures)["train"]
    for (image, label), record in zip(tfds.as_numpy(pairs), records, strict=True):
        assert label == record.label
        assert distance(image, Image.open(io.BytesIO(FILES[record.key])).convert("RGB")) < 2


def test_tfds_reads_meta_columns_that_are_null_and_a_split_without_labels(annotated):
    full, empty = (examples(annotated, "test")[key] for key in ("2.jpg", "3.jpg"))
    assert (full["meta/city"].decode(), full["meta/age"], full["meta/ok"]) == ("Åre", -7, True)
    assert (full["meta/box"].tolist(), full["meta/score"]) == ([1, 0], 0.5)
    assert (empty["meta/city"], empty["meta/age"]) == (b"", np.iinfo(np.int64).min)
    assert (empty["meta/tags"].tolist(), empty["image/class/label"]) == ([], -1)


def test_tfds_opens_a_dataset_without_classes(source, dest):
    write_tree(source, ["1.jpg"])
    inline.pack(source, dest, labels="none")
    assert examples(dest, "train")["1.jpg"]["image/class/label"] == -1


@pytest.mark.parametrize("odd", [" cat", "cat ", "", " ", "a\nb", "a\rb", "\u2028", "\ufeff "])
def test_an_odd_class_name_neither_shifts_nor_merges_labels_in_tfds(tmp_path, odd):
    classes = ["cat", odd, f'"{odd}"', "größe"]
    (tmp_path / LABELS).write_bytes(tfds_files(Manifest(id="", classes=classes))[LABELS])
    names = tfds.features.ClassLabel(names_file=tmp_path / LABELS).names
    assert (len(set(names)), names[0], names[3]) == (4, "cat", "größe")


def test_grain_shuffles_shards_and_resumes_a_split(uneven, train):
    def iterator():
        source = shardkit.open_dataset(uneven)["train"]
        sampler = grain.samplers.IndexSampler(103, shuffle=True, num_epochs=1, seed=1)
        return iter(grain.DataLoader(data_source=source, sampler=sampler))

    first, second = iterator(), iterator()
    records = [next(first) for _ in range(40)]
    second.set_state(first.get_state())
    assert {r.key: r for r in [*records, *second]} == {r.key: r for r in train}
    half = grain.MapDataset.source(train).shuffle(seed=0)[1::2]
    assert len({record.key for record in half}) == 51


def test_the_python_in_the_training_page_runs(uneven, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    monkeypatch.chdir(uneven.parent)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert len(dict(names["predicted"])) == 103
