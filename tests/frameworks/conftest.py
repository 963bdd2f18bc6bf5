"""These tests need libraries that the others do not. `make frameworks` installs and runs them."""

import os

import pytest

import shardkit
from tests.support import inline
from tests.support.sources import jpeg, write_tree

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks for its latest version
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """40 records, each of a class of its own, so that a label names its record."""
    root = tmp_path_factory.mktemp("numbered")
    write_tree(root / "source", {f"c{n:02}/a.jpg": jpeg(n, 64, 48) for n in range(40)})
    inline.pack(root / "source", root / "shards", num_shards=3, labels="top")
    return root / "shards"


@pytest.fixture
def train(numbered):
    return shardkit.open_dataset(numbered)["train"]
