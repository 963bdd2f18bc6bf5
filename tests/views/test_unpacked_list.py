"""What `unpack --list` writes packs back to the same content."""

import shlex

import pytest
from click.testing import CliRunner

import shardkit
from shardkit.cli.app import app
from tests.support import inline
from tests.support.sources import write_tree
from tests.views.test_packing import content


def contents(path):
    return {name: content(split) for name, split in shardkit.open_dataset(path).items()}


@pytest.mark.parametrize("name", ["pets_path", "farm_path", "tags_path"])
def test_the_list_packs_back_to_the_same_content(name, request, tmp_path, dest):
    path = request.getfixturevalue(name)
    result = shardkit.unpack(path, tmp_path / "files", list_file=tmp_path / "files/all.jsonl")
    inline.pack(result.list_file, dest, **result.pack_options)
    assert contents(dest) == contents(path)


def test_the_printed_command_keeps_class_order_and_awkward_meta(pets, tmp_path, dest):
    view = pets.select(["p1.jpg", "p9.jpg"]).select(classes=["owl", "dog", "cat"], renumber=True)
    meta = {"meta/label": ["007", "8"], "meta/path": [{"a": [1]}, None], "score": [1.0, 0.1]}
    inline.pack(view.updated({"key": ["p1.jpg", "p9.jpg"], **meta}), tmp_path / "old")
    arguments = [
        "unpack",
        tmp_path / "old",
        tmp_path / "files",
        "--list",
        tmp_path / "my list.jsonl",
    ]
    printed = CliRunner().invoke(app, list(map(str, arguments))).stdout
    words = shlex.split(printed.partition("To pack them again: shardkit ")[2])
    assert inline.cli(*[dest if word == "NEW" else word for word in words]).returncode == 0
    assert contents(dest) == contents(tmp_path / "old")


def test_the_list_names_only_files_that_were_written(pets_path, tmp_path):
    listed = tmp_path / "some.jsonl"
    write_tree(tmp_path / "files", {"p2.jpg": b"another file"})
    assert not shardkit.unpack(pets_path, tmp_path / "files", keys="p2.jpg", list_file=listed).ok
    assert not listed.exists()
    shardkit.unpack(pets_path, tmp_path / "files", keys=["p1.jpg", "p61.jpg"], list_file=listed)
    assert len(listed.read_text().splitlines()) == 2
