"""Keys, labels and splits from folders as people really arrange them."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardkit
from tests.support import inline
from tests.support.sources import class_names, jpeg, write_tree


@pytest.fixture
def packed(source, dest):
    def pack(names, given="", **options):
        write_tree(source, names)
        return inline.pack(source / given, dest, **options), inline.contents(dest)

    return pack


def test_a_flat_folder_has_no_labels(packed):
    assert packed(["1.jpg", "2.JPEG"])[1] == {"train": {"1.jpg": None, "2.JPEG": None}}


def test_split_folders_share_one_label_map(packed):
    summary, data = packed(["Train/b/1.jpg", "VALID/a/1.jpg", "VALID/b/2.jpg", "test/1.jpg"])
    assert data == {
        "test": {"test/1.jpg": None},
        "train": {"Train/b/1.jpg": "b"},
        "valid": {"VALID/a/1.jpg": "a", "VALID/b/2.jpg": "b"},
    }
    assert summary.warnings == ["The training split lacks 1 class of another split: a."]


def test_a_class_named_train_is_a_class(packed):
    summary, data = packed([f"{name}/1.jpg" for name in ("bus", "tank", "train", "tram")])
    assert (list(data), summary.warnings) == (["train"], [])
    assert summary.classes == ["bus", "tank", "train", "tram"]


def test_another_folder_beside_two_splits_is_a_split(packed):
    summary, data = packed(["train/a/1.jpg", "test/b/1.jpg", "Extra/a/1.jpg"])
    assert list(data) == ["extra", "test", "train"]
    assert "became splits too: Extra" in summary.warnings[0]


def test_deeper_trees_are_never_guessed(packed):
    with pytest.raises(shardkit.UsageError) as error:
        packed(["a/abbey/1.jpg", "a/alley/1.jpg", "b/bar/1.jpg"])
    for line in ("top    2 classes: a, b", "parent 3 classes: abbey", "path   3 classes: a/abbey"):
        assert f"--labels {line}" in str(error.value)


@pytest.mark.parametrize(
    ("labels", "name"), [("top", "a"), ("parent", "abbey"), ("path", "a/abbey"), ("none", None)]
)
def test_labels_chooses_the_folders(packed, labels, name):
    assert packed(["val/a/abbey/1.jpg"], labels=labels)[1] == {"val": {"val/a/abbey/1.jpg": name}}


def test_a_wrapper_folder_is_pointed_out(packed):
    assert "only one class, images" in packed(["images/1.jpg"])[0].warnings[0]


def test_loose_images_are_named_and_never_trained_on_without_a_label(packed, dest):
    summary, _ = packed(["train/a/1.jpg", "train/b/1.jpg", "train/loose.jpg", "cover.png"])
    assert inline.skipped(dest) == {"train/loose.jpg": "no_label", "cover.png": "no_split"}
    assert len(summary.warnings) == 2


def test_hidden_files_and_folders_are_counted_and_nothing_else(packed):
    junk = [".git/x/1.jpg", "a/._1.jpg", "__MACOSX/a/1.jpg", "a/@eaDir/1.jpg/t.jpg"]
    summary, _ = packed(["a/1.jpg", "b/1.jpg", "a/n.TXT", "README", *junk])
    assert summary.classes == ["a", "b"]
    assert summary.ignored == {".txt": 1, "hidden": 4, "no extension": 1}


def test_links_are_followed_and_their_traps_survived(source, dest, tmp_path):
    write_tree(tmp_path, ["source/a/1.jpg", "far/2.jpg"])
    (source / "b").symlink_to(tmp_path / "far")
    (source / "a/loop").symlink_to(source)
    (source / "a/up").symlink_to(tmp_path)
    (source / "a/gone.jpg").symlink_to("nowhere")
    os.mkfifo(source / "a/pipe.jpg")
    summary = inline.pack(source, dest)
    assert inline.contents(dest) == {"train": {"a/1.jpg": "a", "b/2.jpg": "b"}}
    assert inline.skipped(dest) == {"a/gone.jpg": "unreadable", "a/pipe.jpg": "unreadable"}
    assert summary.ignored == {"link loop": 2}


def test_an_unreadable_folder_is_an_error_and_an_unreadable_file_a_skip(source, dest, monkeypatch):
    write_tree(source, ["a/1.jpg", "a/secret.jpg", "b/1.jpg", ".Trashes/1.jpg"])
    forbidden, real = [b"/b/.", b"secret.jpg", b".Trashes/."], os.open

    def guarded(path, *rest, **options):  # file modes do not stop root
        if os.fsencode(path).endswith(tuple(forbidden)):
            raise PermissionError
        return real(path, *rest, **options)

    monkeypatch.setattr(os, "open", guarded)
    with pytest.raises(shardkit.ShardkitError, match="Cannot read the folder b"):
        inline.pack(source, dest)
    del forbidden[0]
    assert inline.pack(source, dest).packed == 2
    assert inline.skipped(dest) == {"a/secret.jpg": "unreadable"}


def test_any_name_is_packed_and_found_by_its_key(source, dest):
    keys = {
        "é t/猫 1.jpg": "é t/猫 1.jpg",
        "b/100%\n#?.jpg": "b/100%\n#?.jpg",
        os.fsdecode(b"b/caf\xe9.jpg"): r"b/caf\xe9.jpg",
        r"b/caf\xe9.jpg": r"b/caf\x5cxe9.jpg",
    }
    files = write_tree(source, {name: jpeg(n) for n, name in enumerate(keys)})
    inline.pack(source, dest)
    train = shardkit.open_dataset(dest)["train"]
    assert {name: train.get(key).image for name, key in keys.items()} == files


@pytest.mark.parametrize(
    ("folders", "options", "classes"),
    [
        (["10", "2", "0"], {}, [str(n) for n in range(11)]),
        (["001", "003"], {}, ["000", "001", "002", "003"]),
        (["1", "2"], {"first_label": 1}, ["background", "1", "2"]),
        (["100000", "2"], {}, ["100000", "2"]),
        (["b", "a"], {"first_label": 1}, ["background", "a", "b"]),
        (["a", "c"], {"classes": ["c", "b", "a"]}, ["c", "b", "a"]),
    ],
)
def test_class_numbering(packed, folders, options, classes):
    summary, data = packed([f"{folder}/1.jpg" for folder in folders], **options)
    assert summary.classes == classes
    assert data["train"] == {f"{folder}/1.jpg": folder for folder in folders}


@pytest.mark.parametrize(
    ("folders", "options", "message"),
    [
        (["7", "07"], {}, "same label"),
        (["0", "1"], {"first_label": 1}, "never renumbered"),
        (["a", "b"], {"classes": ["a"]}, "--classes lacks: b"),
        (["a"], {"classes": ["a", "a"]}, "twice"),
        (["a"], {"label_pattern": "(zebra)"}, "matches nothing"),
        (["a"], {"group_pattern": "(zebra)"}, "finds no group"),
        (["train/a", "val/a"], {"split": "train=0.5,val=0.5"}, "its own split val"),
    ],
)
def test_doubtful_labels_and_splits_are_refused(packed, folders, options, message):
    with pytest.raises(shardkit.UsageError, match=message):
        packed([f"{folder}/1.jpg" for folder in folders], **options)


def test_a_class_file_as_windows_saves_it(packed, tmp_path):
    (tmp_path / "classes.txt").write_bytes("\ufeffb \r\n\r\na\r\n".encode())
    summary, _ = packed(["a/1.jpg", "b/1.jpg"], classes=tmp_path / "classes.txt")
    assert summary.classes == ["b", "a"]


def test_labels_in_file_names(packed):
    _, data = packed(
        ["train/cat.1.jpg", "train/dog.2.jpg", "test/3.jpg"], label_pattern=r"/(\D+)\."
    )
    assert data["train"] == {"train/cat.1.jpg": "cat", "train/dog.2.jpg": "dog"}
    assert data["test"] == {"test/3.jpg": None}


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("x/*/*.jpg", ["a/1.jpg", "a/22.jpg", "b/3.jpg"]),
        ("x/**/?.jpg", ["0.jpg", "a/1.jpg", "b/3.jpg", "b/c/4.jpg"]),
        ("x/[!a]/**", ["b/3.jpg", "b/5.png", "b/c/4.jpg"]),
        ("x/[^a]/*.{png,gif}", ["b/5.png"]),
        ("x/{a,z}/[0-1-].jpg", ["a/1.jpg"]),
        ("x/a/*", ["1.jpg", "22.jpg"]),
        ("y [1]", ["6.jpg"]),
        ("y [1]/*.jpg", ["6.jpg"]),
    ],
)
def test_globs(packed, pattern, keys):
    names = ["0.jpg", "a/1.jpg", "a/22.jpg", "b/3.jpg", "b/c/4.jpg", "b/5.png"]
    _, data = packed([*(f"x/{name}" for name in names), "y [1]/6.jpg"], pattern, labels="none")
    assert sorted(data["train"]) == keys


def test_the_image_root_lengthens_keys_and_leaves_labels(packed, source):
    _, data = packed(["day1/a/1.jpg", "day1/b/1.jpg"], "day1", image_root=source)
    assert data == {"train": {"day1/a/1.jpg": "a", "day1/b/1.jpg": "b"}}


def test_an_image_keeps_its_split_whatever_the_seed_and_the_other_images(source, tmp_path):
    write_tree(source, class_names(200))
    inline.pack(source, tmp_path / "one", split="train=0.8,val=0.2")
    write_tree(source, class_names(300))
    inline.pack(source, tmp_path / "two", split={"val": 0.2, "train": 0.8}, seed=5)
    one, two = (inline.contents(tmp_path / name) for name in ("one", "two"))
    assert all(one[split].keys() < two[split].keys() for split in ("train", "val"))
    assert 40 <= len(two["val"]) <= 80


def test_a_group_stays_in_one_split(packed):
    names = [f"{c}/patient{p}_{n}.jpg" for c in "ab" for p in range(20) for n in range(2)]
    _, data = packed(names, split="train=0.5,val=0.5", group_pattern=r"(patient\d+)")
    train, val = ({key[2:-6] for key in data[split]} for split in ("train", "val"))
    assert train and val and not train & val


CONTENT = st.sampled_from([jpeg(), jpeg(1), jpeg()[:400], b"", b"<html>"])
FOLDERS = st.sampled_from(["", "a/", "b/", "a/deep/", ".hidden/", "__MACOSX/", "train/"])
NAMES = st.sampled_from(["1.jpg", "2.PNG", "3.jpeg", ".4.jpg", "5.txt", "six", "é.tif"])


@settings(max_examples=40)
@given(st.dictionaries(st.tuples(FOLDERS, NAMES).map("".join), CONTENT, max_size=25))
def test_files_found_are_packed_or_skipped_or_ignored(tmp_path_factory, files):
    root = tmp_path_factory.mktemp("tree")
    files = write_tree(root / "source", {**files, "a/0.jpg": jpeg()})
    summary = inline.pack(root / "source", root / "dest", labels="top", num_shards=3)
    packed = {key for keys in inline.contents(root / "dest").values() for key in keys}
    skipped = inline.skipped(root / "dest").keys()
    assert (summary.packed, sum(summary.skipped.values())) == (len(packed), len(skipped))
    assert packed | skipped <= files.keys()
    assert len(packed | skipped) + sum(summary.ignored.values()) == summary.found == len(files)


@pytest.mark.parametrize(
    ("pattern", "message"), [("[z-a]/*", "not a valid glob"), ("*", r"end the glob with /\*\*")]
)
def test_a_glob_that_cannot_match_says_why(packed, pattern, message):
    with pytest.raises(shardkit.ShardkitError, match=message):
        packed(["a/1.jpg"], pattern)


def test_a_stray_folder_beside_the_splits_can_be_left_out(packed):
    names = ["train/a/1.jpg", "val/a/1.jpg", "Sample images/1.jpg"]
    with pytest.raises(shardkit.UsageError, match=r"Sample images.*/\{train,val\}/\*\*"):
        packed(names)
    assert list(packed(names, "{train,val}/**")[1]) == ["train", "val"]


def test_a_test_folder_beside_classes_is_pointed_out(packed):
    summary, _ = packed([f"{name}/1.jpg" for name in ("cat", "dog", "owl", "test")])
    assert "test was not read as a split" in summary.warnings[0]


def test_a_split_that_loses_every_image_is_pointed_out(packed):
    summary, _ = packed({"train/1.jpg": jpeg(), "val/1.jpg": b""})
    assert "Every new image of val was skipped" in summary.warnings[0]


@pytest.mark.parametrize(
    "wrong",
    [
        {"source": None},
        {"dest": 5},
        {"classes": 5},
        {"meta_columns": [1]},
        {"exclude": ["a/1.jpg"]},
        {"label_pattern": b"(a)"},
        {"label_pattern": "(a{99999999999})"},
    ],
)
def test_an_argument_of_the_wrong_type_is_a_usage_error(source, dest, wrong):
    with pytest.raises(shardkit.UsageError):
        shardkit.pack(**{"source": source, "dest": dest, **wrong})


def test_a_destination_under_a_file_is_refused(source, tmp_path):
    write_tree(tmp_path, ["source/1.jpg", "file"])
    with pytest.raises(shardkit.UsageError, match="file, which is a file"):
        inline.pack(source, tmp_path / "file/deep/shards")
