import json

import pytest

import shardkit
from tests.reading.conftest import no_launcher  # noqa: F401
from tests.support import inline
from tests.support.sources import write_tree

PETS = ["cat"] * 6 + ["dog"] * 3 + ["owl"]


def pack_rows(root, rows, name="rows", **options):
    write_tree(root / "source", [row["path"] for row in rows])
    (root / f"source/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    inline.pack(root / f"source/{name}.jsonl", root / "shards", **options)
    return root / "shards"


@pytest.fixture(scope="session")
def pets_path(tmp_path_factory):
    """60 records to train on, from two commits of which only the second has `city`; and 10 more."""
    root = tmp_path_factory.mktemp("pets")
    rows = [
        {
            "path": f"p{n}.jpg",
            "label": PETS[n % 10],
            "split": "train" if n < 60 else "val",
            "age": n,
        }
        for n in range(70)
    ]
    pack_rows(root, rows[10:], num_shards=3)
    later = [row | {"city": f"town {row['age']}"} for row in rows[:10]]
    return pack_rows(root, later, "later", num_shards=2, append=True)


@pytest.fixture(scope="session")
def farm_path(tmp_path_factory):
    rows = [
        {"path": f"f{n}.jpg", "label": ["ant", "dog"][n % 2], "barn": f"b{n // 3}", "box": [n, 1]}
        for n in range(12)
    ]
    return pack_rows(tmp_path_factory.mktemp("farm"), rows, num_shards=2, group_column="barn")


@pytest.fixture(scope="session")
def tags_path(tmp_path_factory):
    sets = [["sun", "dog"], ["sun"], ["dog", "sea", "sun"], []]
    rows = [{"path": f"t{n}.jpg", "labels": sets[n % 4]} for n in range(12)]
    return pack_rows(tmp_path_factory.mktemp("tags"), rows, multi_label=True)


@pytest.fixture
def pets(pets_path):
    return shardkit.open_dataset(pets_path)["train"]


@pytest.fixture
def farm(farm_path):
    return shardkit.open_dataset(farm_path)["train"]


@pytest.fixture
def tags(tags_path):
    return shardkit.open_dataset(tags_path)["train"]


def names(split):
    """Return each key's class names."""
    return {r.key: sorted(split.classes[label] for label in r.labels or ()) for r in split}
