import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import shardkit
from shardkit import UsageError
from shardkit.bench import run
from shardkit.cli import demo
from shardkit.cli.app import app
from tests.support.sources import snapshot

PAGE = (Path(__file__).parents[2] / "docs/bench.md").read_text(encoding="utf-8")
QUICK = ["--seconds", "0.2", "--readers", "python", "--repeats", "1", "--image-size", "64"]


def invoke(*arguments):
    return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)


@pytest.fixture
def here(packed, tmp_path, monkeypatch):
    shutil.copytree(packed[1], tmp_path / "shards")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_documented_command_prints_one_screen_and_writes_the_report(here):
    (command,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    result = invoke(*shlex.split(command)[1:], *QUICK)
    saved = json.loads((here / "bench-report/results.json").read_text())
    assert result.exit_code == 0
    assert saved["verdict"] in result.stdout
    assert re.search(r"Python training +[\d,.]+ +[\d,.]+ +[\d.]+x", result.stdout)
    assert sum(-(-len(line) // 80) or 1 for line in result.stdout.splitlines()) <= 24
    assert "takes 4,000 images/s" in (here / "bench-report/report.md").read_text()
    assert "Race 1 of 3: Bytes only" in result.stderr


def test_the_documented_python_runs(here, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code.replace("seconds=10", "seconds=0.2, repeats=1, image_size=64"), names := {})
    assert names["result"].verdict in capsys.readouterr().out


def test_json_is_all_that_stdout_holds(packed):
    result = invoke("bench", packed[1], "--json", "--concurrency", "1,3", *QUICK)
    sweep = json.loads(result.stdout)["comparisons"][0]["sweep"]
    assert {trial["concurrency"] for trial in sweep if trial["side"] == "raw"} == {1, 3}


def test_measuring_nothing_is_a_failure(packed, monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    result = invoke("bench", packed[1], "--readers", "torch")
    assert result.exit_code == 1
    assert "Not run: PyTorch" in result.stdout


def test_concurrency_must_be_numbers(packed):
    with pytest.raises(UsageError, match="--concurrency"):
        invoke("bench", packed[1], "--concurrency", "many")


@pytest.mark.slow
def test_the_demo_runs_twice_and_keeps_what_it_finds(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "IMAGES", 40)
    monkeypatch.setattr(demo, "SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "shardkit-demo"
    first = json.loads(invoke("demo", "--json").stdout)
    assert first["pack"]["packed"] == first["bench"]["scope"]["records"] == 40
    assert shardkit.open_dataset(root / "shards").classes == [
        "circle",
        "hexagon",
        "square",
        "triangle",
    ]
    (root / "notes.txt").write_text("mine")
    shards = snapshot(root / "shards", "*.tfrecord")
    assert "report.html" in invoke("demo").stdout
    assert snapshot(root / "shards", "*.tfrecord") == shards
    assert (root / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", [".", "mine.txt"])
def test_the_demo_refuses_someone_elses_files(tmp_path, name):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(UsageError, match="new or empty folder"):
        invoke("demo", tmp_path / name)
    assert snapshot(tmp_path) == {"mine.txt": b"mine"}
