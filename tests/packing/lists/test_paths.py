import os

import pytest

from shardkit.errors import ShardkitError, UsageError
from shardkit.sources.lists import paths
from tests.support.sources import write_tree


@pytest.mark.parametrize(
    "path",
    ["{root}/cat/1.jpg", "file://{root}/cat/1.jpg", "/cat/1.jpg", "\\cat\\1.jpg", ".\\cat\\1.jpg",
     "cat//1.jpg", "dog/../cat/1.jpg", "cat/1", " cat/1.jpg "],
)  # fmt: skip
def test_every_spelling_of_a_path_gives_the_real_key(read, images, path):
    found = read(f"path\n{path.format(root=images)}\n", image_root=images)
    status = (images / "cat/1.jpg").stat()
    assert found.rows == {"cat/1.jpg": {"size": 5, "version": status.st_mtime_ns}}


@pytest.mark.parametrize("root_given", [False, True])
@pytest.mark.parametrize(
    "path",
    ["../source2/x.jpg", "cat/../../source2/x.jpg", "..\\source2\\x.jpg", "{root}2/x.jpg",
     "{root}/../source2/x.jpg", "C:\\cat\\1.jpg", "gs://bucket/cat/1.jpg", "https://host/1.jpg"],
)  # fmt: skip
def test_a_path_outside_the_root_is_refused(read, images, path, root_given):
    write_tree(images.with_name("source2"), {"x.jpg": b"x"})
    text = f"path\n{'/' * root_given}cat/1.jpg\n{path.format(root=images)}\n"
    with pytest.raises(UsageError, match=r"row 3 of list.csv, is outside.*--image-root"):
        read(text, image_root=images if root_given else None)


def test_absolute_paths_may_go_through_the_roots_link(read, images, tmp_path):
    (tmp_path / "link").symlink_to(images)
    found = read(f"path\n{images.resolve()}/cat/1.jpg\n", image_root=tmp_path / "link")
    assert found.column("size") == {"cat/1.jpg": 5}


def test_names_are_matched_as_the_disk_spells_them(read, images):
    names = ["cat/a\\b.jpg", "cafe\u0301/e\u0301.jpg", "caf\u00e8/v1.2.PNG", "cat/raw.dat"]
    write_tree(images, dict.fromkeys(names, b"x"))
    text = "path\ncat/a\\b.jpg\ncaf\u00e9/\u00e9.jpg\ncafe\u0300/v1.2\ncat/raw.dat\n"
    assert read(text).column("size") == dict.fromkeys(names, 1)


def test_an_id_with_two_images_is_refused(read, images):
    write_tree(images, {"cat/1.png": b"x", "cat/2.xml": b"x"})
    assert list(read("id\ncat/2\n").rows) == ["cat/2.jpg"]
    with pytest.raises(ShardkitError, match=r"row 3 .* cat/1.jpg, cat/1.png"):
        read("id\ncat/2\ncat/1\n")


def test_every_row_and_every_image_beside_them_is_accounted_for(read, images):
    os.mkfifo(images / "cat/pipe.jpg")
    (images / "cat/link.jpg").symlink_to("nowhere")
    lost = ["cat/link.jpg", "owl/4.jpg", "cat/1.jpg/x.jpg", "x" * 300 + "/1.jpg", "a\0/1.jpg"]
    found = read("\n".join(["path", "cat/1.jpg", "cat/pipe.jpg", *lost]))
    expected = {"cat/1.jpg": None, "cat/pipe.jpg": "unreadable"} | dict.fromkeys(lost, "missing")
    assert found.column("reason") == expected
    assert found.rows["owl/4.jpg"]["size"] == -1
    assert found.ignored == {"not in the list": 2}


def test_only_the_folders_that_rows_name_are_listed(read):
    assert read("path\ncat/1.jpg\n").ignored == {"not in the list": 1}


def test_very_many_folders_are_listed_by_their_parents(read, images, monkeypatch):
    monkeypatch.setattr(paths, "_MAX_FOLDERS", 2)
    names = [f"deep/{a}/{b}/1.jpg" for a in "ab" for b in "xyz"] + ["deep/a b/1.jpg"]
    write_tree(images, dict.fromkeys(names, b"x"))
    found = read("\n".join(names), "a.txt")
    assert (found.column("size"), found.ignored) == (dict.fromkeys(names, 1), {})


def test_a_wrong_root_is_refused_with_the_right_one(read, images):
    with pytest.raises(UsageError, match=f"Try --image-root {images}/cat$"):
        read("id,label\n1,a\n2,b\n")
    with pytest.raises(UsageError, match="is not a folder"):
        read("id,label\n1,a\n", image_root=images / "nope")
