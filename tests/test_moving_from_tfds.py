"""Before and after, the TFDS examples of docs/moving.md give the same shapes and labels."""

import io

import pytest
import tensorflow_datasets as tfds

from tests.support.manual import epochs_of_section
from tests.support.sources import jpeg

pytestmark = pytest.mark.slow


NAMES = ["owl", "cat", "dog"]  # not in sorted order
LABELS = [0] * 24 + [1] * 16 + [2] * 8


def test_from_tfds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "tensorflow_datasets/pets/1.0.0").mkdir(parents=True)
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=NAMES)}
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity("pets", tfds.core.Version("1.0.0"), str(folder), "pets"),
        features=tfds.features.FeaturesDict(features),
        supervised_keys=("image", "label"),
    )
    # Not a builder's download_and_prepare, which looks for the dataset in Google's bucket.
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=20)
    writer.initialize_splits(["train"])
    examples = [{"image": io.BytesIO(jpeg(n)), "label": label} for n, label in enumerate(LABELS)]
    writer.add_examples({"train": examples})
    writer.close_all()

    expected, scope = ({((16, 224, 224, 3), "float32")}, LABELS), {}
    assert epochs_of_section("From TFDS", scope) == [expected] * 2
    assert scope["train"].classes == NAMES
