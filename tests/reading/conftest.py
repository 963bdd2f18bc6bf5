import json
import shutil

import pytest

import shardkit
from tests.support import inline
from tests.support.sources import class_names, jpeg, write_tree


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "TF_CONFIG", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """103 records in shards of 18 and, appended with larger images and a new class, of 3 or 4."""
    root = tmp_path_factory.mktemp("uneven")
    write_tree(root / "source", class_names(90))
    inline.pack(root / "source", root / "shards", num_shards=5)
    write_tree(root / "source", {f"ant/{n}.jpg": jpeg(n, 64, 48) for n in range(13)})
    inline.pack(root / "source", root / "shards", num_shards=4, append=True)
    return root / "shards"


@pytest.fixture
def train(uneven):
    return shardkit.open_dataset(uneven)["train"]


@pytest.fixture
def copy(uneven, dest):
    """The uneven dataset, to damage."""
    return shutil.copytree(uneven, dest)


@pytest.fixture(scope="session")
def annotated(tmp_path_factory):
    """Every type of meta column, null in the second record, and a split without labels."""
    root = tmp_path_factory.mktemp("annotated")
    write_tree(root / "source", [f"{n}.jpg" for n in range(4)])
    meta = {"city": "Åre", "age": -7, "score": 0.5, "ok": True, "box": [1, 0], "tags": ["a", "b"]}
    rows = [
        {"path": "0.jpg", "label": "cat", "split": "train", **meta},
        {"path": "1.jpg", "label": "dog", "split": "train"},
        {"path": "2.jpg", "split": "test", **meta},
        {"path": "3.jpg", "split": "test"},
    ]
    (root / "source/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    inline.pack(root / "source/rows.jsonl", root / "shards", meta_columns=list(meta))
    return root / "shards"


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Smooth colour and grey pictures, from one pixel to large enough for a scaled decode."""
    from tests.reading.pictures import FILES

    root = tmp_path_factory.mktemp("pictures")
    write_tree(root / "source", FILES)
    inline.pack(root / "source", root / "shards")
    return root / "shards"
