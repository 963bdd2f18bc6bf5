"""The manual's commands for trying Cloud Storage without a bucket run as they are written."""

import shlex
import subprocess
import sys

import pytest

import shardkit
from tests.support.manual import ROOT, blocks, run
from tests.support.sources import class_names, write_tree

pytestmark = pytest.mark.slow


def test_the_served_folder_is_packed_into_the_bucket_in_memory(tmp_path, monkeypatch):
    photos = write_tree(tmp_path / "photos", class_names(9))
    ((_, code),) = blocks((ROOT / "docs/cloud.md").read_text(encoding="utf-8"), "text")
    serve, pack = code.split("\n\n")
    serve = serve.replace("9023", "0").replace("=photos", f"={tmp_path / 'photos'}")  # a free port
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *shlex.split(serve)[1:]], cwd=ROOT, **pipes) as server:
        url = server.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:") and "http://127.0.0.1:9023" in pack
        run("sh", pack.replace("http://127.0.0.1:9023", url), tmp_path)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        train = shardkit.open_dataset("gs://out/shards")["train"]
        assert {record.key: record.image for record in train} == photos
    assert server.returncode == 0
