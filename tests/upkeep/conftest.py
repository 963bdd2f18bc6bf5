import io
import json
import shutil

import pytest
from click.testing import CliRunner
from PIL import Image

from shardkit.cli.app import app
from tests.support.inline import pack
from tests.support.sources import class_names, jpeg, write_tree


@pytest.fixture
def png():
    buffer = io.BytesIO()
    Image.open(io.BytesIO(jpeg("png"))).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture
def packed(source, dest, png):
    """Three shards of train and one of val, with a converted and a skipped image."""
    write_tree(source, class_names(30, prefix="train/") + class_names(6, prefix="val/"))
    write_tree(source, {"train/cat/drawn.png": png, "train/dog/empty.jpg": b""})
    pack(source, dest, num_shards="train=3,val=1", seed=7)
    return dest


@pytest.fixture
def with_meta(source, dest):
    names = class_names(12)
    write_tree(source, names)
    rows = (
        {"path": name, "label": name[:3], "z": n / 7, "a": {"n": [n, None]}, "who": f"p{n % 3}"}
        for n, name in enumerate(names)
    )
    (source / "list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pack(source / "list.jsonl", dest, num_shards=2, group_column="who")
    return dest


@pytest.fixture
def uploaded(gcs, source):
    for name in class_names(12):
        gcs.put("bucket", f"in/{name}", jpeg(name))
    pack("gs://bucket/in", "gs://bucket/out", num_shards=2, anonymous=True)
    return "gs://bucket/out"


@pytest.fixture
def lose_source(source):
    return lambda: shutil.rmtree(source)


@pytest.fixture
def command():
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
