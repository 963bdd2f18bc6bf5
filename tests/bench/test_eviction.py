import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import shardkit
from shardkit.bench.eviction import Evictor

SIZE = 1 << 18


def written(folder, name):
    with open(folder / name, "wb") as file:
        file.write(os.urandom(SIZE))
        file.flush()
        os.fsync(file.fileno())
    return os.fsencode(folder / name), SIZE


def resident(file):
    command = ["fincore", "--bytes", "--noheadings", "--output", "RES", file[0]]
    return int(subprocess.check_output(command))


@pytest.mark.skipif(not shutil.which("fincore"), reason="fincore, the judge, is not installed")
def test_only_the_named_files_go_and_fincore_agrees(tmp_path):
    ours, other = written(tmp_path, "ours"), written(tmp_path, "other")
    assert resident(ours) == SIZE
    assert Evictor().evict([ours]) == (resident(ours) == 0)
    assert resident(other) == SIZE


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
def test_advice_that_the_kernel_ignores_is_not_confirmed(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fadvise", lambda *_: None)
    assert Evictor().evict([written(tmp_path, "file")]) is False


def test_without_fadvise_nothing_is_confirmed(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    assert Evictor().evict([written(tmp_path, "file")]) is False


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_raw_files_in_memory_are_labelled(packed):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source = shutil.copytree(packed[0], Path(folder) / "source")
        result = shardkit.benchmark(
            packed[1], source=source, readers="python", seconds=0.1, repeats=1, concurrency=[1]
        )
    assert result.comparisons[0].cold_confirmed is False
    assert "could not be confirmed cold" in result.verdict
