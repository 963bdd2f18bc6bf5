"""The tutorial runs as it is written, and prints what it shows."""

import re

import pytest

from tests.support.manual import ROOT, blocks, run

pytestmark = pytest.mark.slow


# What depends on the machine. The race's verdict is one of several sentences.
VARYING = r"in [\d.]+ s|\d+(?= of 800 right)|From a cold cache.*| +[\d,.]+ +[\d,.]+ +[\d.]+x.*"


def steady_lines(text):
    return [" ".join(re.sub(VARYING, "", line).split()) for line in text.splitlines()]


@pytest.mark.timeout(600)
def test_each_step_prints_what_the_page_shows_and_the_model_learns(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    outputs = []
    for language, code in blocks((ROOT / "docs/tutorial.md").read_text(), "sh|python|text"):
        if language == "text":
            printed = steady_lines(outputs[-1].replace(str(tmp_path), "/home/you/shardkit"))
            assert [line for line in steady_lines(code) if line not in [*printed, "..."]] == []
        else:
            outputs.append(run(language, code.replace("--seconds 30", "--seconds 3"), tmp_path))
    assert int(re.findall(r"(\d+) of 800 right", "".join(outputs))[-1]) > 680
    assert (tmp_path / "model.pt").exists() and (tmp_path / "bench-report/report.html").exists()
