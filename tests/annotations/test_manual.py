"""Runs the examples of docs/annotations.md as they are written."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from shardkit.cli.app import app
from tests.annotations.drawn import captions, coco, saved, with_masks
from tests.support.sources import snapshot

PAGE = (Path(__file__).parents[2] / "docs/annotations.md").read_text(encoding="utf-8")


def test_every_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "coco/annotations/captions_train2017.json", captions(range(6)))
    coco(tmp_path / "coco/train2017").rename("coco/annotations/instances_train2017.json")
    with_masks(tmp_path / "scans")
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            words = shlex.split(line)[1:] + ["--workers", "1"] * line.startswith("shardkit pack")
            assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0, line
    assert snapshot(tmp_path / "files/mask") == snapshot(tmp_path / "scans/masks")
    assert "<rect x=" in (tmp_path / "report.html").read_text()
