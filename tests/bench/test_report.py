import errno
import json
import os
import shutil
from dataclasses import replace
from statistics import median

import pytest
from markdown_it import MarkdownIt

import shardkit
from shardkit.bench.report import write_report
from tests.support.browser import DESKTOP, PHONE, browse  # noqa: F401
from tests.support.sources import snapshot

MARKUP = "<img src=x onerror=alert(1)> *a* [b](c) `d` | &amp; {{ 7 }} " + "long" * 30


@pytest.fixture(scope="module")
def report(packed, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    dest = shutil.copytree(packed[1], root / MARKUP)
    options = {"readers": "python", "seconds": 0.2, "concurrency": [1, 2], "consume": 4000}
    options["image_size"] = 64
    shardkit.benchmark(dest, out=root / "out", **options)  # its own report may be replaced
    return shardkit.benchmark(dest, out=root / "out", **options), root / "out"


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_charts_render_offline_and_markup_stays_text(report, browse, width):  # noqa: F811
    result, folder = report
    visit = browse(folder / "report.html", width)
    assert (visit.requests, visit.errors, visit.overflows()) == ([], [], False)
    assert visit.page.inner_text(".lead") == result.verdict
    raw, shards = (
        visit.page.locator(f"main > :first-child .{side}").bounding_box()["width"]
        for side in ("raw", "shards")
    )
    assert shards / raw == pytest.approx(result.training_speedups["python"], rel=0.1)
    assert visit.page.inner_text(".subtitle").endswith(MARKUP)
    assert visit.page.locator("img, script").count() == 0
    charts = visit.page.locator("svg.chart").all()
    assert len(charts) == 3
    for chart in charts:
        assert chart.bounding_box()["width"] > 300
        assert chart.get_by_text("split.loader").bounding_box()["height"] >= 10


def test_markup_stays_text_in_markdown(report):
    tokens = MarkdownIt().parse((report[1] / "report.md").read_text())
    texts = [child.content for t in tokens for child in t.children or [] if child.type == "text"]
    assert any(text.endswith(MARKUP) for text in texts)
    assert report[0].verdict in texts


def test_results_hold_every_trial_and_the_figures_follow_from_them(report):
    results = json.loads((report[1] / "results.json").read_text())
    assert (results["format"], results["format_version"]) == ("shardkit-bench", 1)
    assert results["settings"]["concurrency"] == [1, 2]
    assert results["versions"]["shardkit"] == shardkit.__version__
    for comparison in results["comparisons"]:
        assert len(comparison["sweep"]) == 3
        for side in ("raw", "shards"):
            trials = [trial for trial in comparison["trials"] if trial["side"] == side]
            rates = [trial["images"] / trial["seconds"] for trial in trials]
            assert [min(rates), median(rates), max(rates)] == [
                comparison[side][name] for name in ("slowest", "images_per_second", "fastest")
            ]


def test_a_full_disk_leaves_the_earlier_report_whole(report, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = shutil.copytree(report[1], tmp_path / "out")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(shardkit.StorageError, match="No space left"):
        write_report(replace(report[0], verdict="Another.", comparisons=[]), folder)
    assert snapshot(folder) == snapshot(report[1])
