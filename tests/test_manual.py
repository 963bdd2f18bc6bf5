"""The manual's examples run, and what it names exists."""

import re

import pytest

import shardkit
from shardkit.cli.app import app
from tests.support import inline
from tests.support.manual import ROOT, blocks, run
from tests.support.sources import class_names, jpeg, write_tree

PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# These need data of their own, and run beside the tests of their features.
RUN_ELSEWHERE = {"bench.md", "recipes.md", "tensorflow.md", "training.md", "upkeep.md"}
RUN_ELSEWHERE |= {"annotations.md"}
RUN_ELSEWHERE |= {"moving.md", "tutorial.md"}  # in files of their own


def examples(page):
    return blocks(PAGES[page].read_text())


@pytest.mark.parametrize("page", sorted(p for p in PAGES.keys() - RUN_ELSEWHERE if examples(p)))
@pytest.mark.slow
def test_the_examples_run(page, tmp_path, gcs):
    for name, data in write_tree(tmp_path / "photos", class_names(60)).items():
        gcs.put("bucket", f"photos/{name}", data)
    write_tree(tmp_path / "more-photos", {"cat/a.jpg": jpeg(1), "dog/b.jpg": jpeg(2)})
    if page == "format.md":
        inline.pack(tmp_path / "photos", tmp_path / "shards")
    text = PAGES[page].read_text()
    for language, code in examples(page):
        quick = re.sub(r"(shardkit bench .*)", r"\1 --seconds 2 --readers python", code)
        printed = run(language, quick, tmp_path).replace(str(tmp_path), "/data").splitlines()
        # A block of text right below an example is its output.
        for shown in re.findall(rf"{re.escape(code)}```\n\n```text\n(.*?)```", text, re.S):
            assert {line for line in shown.splitlines() if line.strip() != "..."} <= set(printed)


def test_the_reference_names_every_flag_and_public_name():
    page = PAGES["reference.md"].read_text()
    commands = app.commands
    flags = {name for c in commands.values() for p in c.params for name in p.opts if "--" in name}
    assert set(re.findall(r"--[a-z-]*[a-z]", page)) == flags | {"--help", "--version"}
    assert [name for name in [*shardkit.__all__, *commands] if f"`{name}" not in page] == []
    assert all(getattr(shardkit, name) for name in shardkit.__all__)


def test_every_guarantee_names_a_test_that_exists():
    code = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGES["guarantees.md"].read_text()))
    assert named and named - set(re.findall(r"def (test_\w+)", code)) == set()


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
