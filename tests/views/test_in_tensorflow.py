"""Views as tf.data pipelines."""

import pytest

from shardkit import mix

pytest.importorskip("tensorflow")


def test_tensorflow_gets_the_loaders_records(pets, farm, tags):
    for view, options in (
        (mix([pets.select(share=0.5), farm, tags], weights=[1, 1, 1]), {}),
        (pets.updated({"key": ["p1.jpg"], "label": ["owl"]}), {"weights": "balanced"}),
    ):
        batches = view.to_tf_dataset(6, as_dict=True, **options).as_numpy_iterator()
        for found, batch in zip(batches, view.loader(6, **options), strict=True):
            assert [key.decode() for key in found["keys"]] == batch.keys
            assert found["labels"].tolist() == batch.labels.tolist()
            if batch.multi_hot is not None:
                assert found["multi_hot"].tolist() == batch.multi_hot.tolist()
