"""An archive packs like the folder that it holds. The pack of that folder is the judge."""

import gzip
import tarfile
import zipfile

import pyarrow as pa
import pytest

import shardkit
from shardkit.sources.containers import fetching, streams
from tests.support import inline
from tests.support.containers import archived, tarred, zipped
from tests.support.sources import class_names, flip_bit, jpeg, snapshot, write_tree

LONG = "train/cat/" + "é" * 90 + ".jpg"
IMAGES = {
    n: jpeg(n) for n in [*class_names(12, prefix="train/"), *class_names(3, prefix="val/"), LONG]
}
FILES = IMAGES | {
    "train/cat/broken.jpg": b"no image",
    "train/cat/empty.jpg": b"",
    "train/cat/0.txt": b"a note",
    "README": b"read me",
    "__MACOSX/train/cat/._0.jpg": b"junk",
}
OPTIONS = {"num_shards": "train=2,val=1", "max_skipped": "50%"}
PETS = {name: jpeg(name) for name in class_names(9)}


def stored(dest):
    return snapshot(dest, "*.tfrecord") | snapshot(dest, "index/*") | snapshot(dest, "*.jsonl")


@pytest.fixture(scope="module")
def of_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    write_tree(root / "in", FILES)
    return inline.pack(root / "in", root / "out", **OPTIONS), stored(root / "out")


def zip64(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
    return zipped(FILES)


def of_tars(mode):
    inner = {
        n: {k.rpartition("/")[2]: v for k, v in FILES.items() if k.startswith(n + "/")}
        for n in ("train/cat", "train/dog")
    }
    rest = {name: data for name, data in FILES.items() if name.rpartition("/")[0] not in inner}
    tars = {
        "train/cat.tar": tarred(inner["train/cat"]),
        "train/dog.tgz": tarred(inner["train/dog"], "w:gz"),
    }
    return tarred(tars | rest, mode)


def in_pieces(data):
    """As bgzip and pigz may write it, and with the zeros that a tape adds."""
    return b"".join(
        gzip.compress(data[at : at + 5000]) for at in range(0, len(data), 5000)
    ) + bytes(99)


def prefixed(prefix, files=FILES):
    return {prefix + name: data for name, data in files.items()}


def halves(name):
    files = list(FILES.items())
    return {name.format(n): archived(name, files[n::2]) for n in range(2)}


WAYS = {
    "stored zip": ("a.zip", lambda _: {"a.zip": zipped(FILES, zipfile.ZIP_STORED)}),
    "deflated zip": ("A.ZIP", lambda _: {"A.ZIP": zipped(FILES)}),
    "ZIP64": ("a.zip", lambda patch: {"a.zip": zip64(patch)}),
    "zip after a program": ("a.zip", lambda _: {"a.zip": b"#!/bin/sh\n" + zipped(FILES)}),
    "backslashes": (
        "a.zip",
        lambda _: {"a.zip": zipped({n.replace("/", "\\"): d for n, d in FILES.items()})},
    ),
    "pax": ("a.tar", lambda _: {"a.tar": tarred(prefixed("./"))}),
    "GNU": ("a.tar", lambda _: {"a.tar": tarred(FILES, format=tarfile.GNU_FORMAT)}),
    "joined by cat": ("a.tar", lambda _: {"a.tar": b"".join(halves("{}.tar").values())}),
    "gzip": ("a.tgz", lambda _: {"a.tgz": tarred(FILES, "w:gz")}),
    "gzip in pieces": ("a.tgz", lambda _: {"a.tgz": in_pieces(tarred(FILES))}),
    "bzip2": ("a.tar.bz2", lambda _: {"a.tar.bz2": tarred(FILES, "w:bz2")}),
    "xz": ("a.tar.xz", lambda _: {"a.tar.xz": tarred(FILES, "w:xz", preset=0)}),
    "tar of tars": ("a.tar", lambda _: {"a.tar": of_tars("w")}),
    "gzip of tars": ("a.tar.gz", lambda _: {"a.tar.gz": of_tars("w:gz")}),
    "wrapped": ("a.zip", lambda _: {"a.zip": zipped(prefixed("data/v1/"))}),
    "inner folder": ("a.tar/x", lambda _: {"a.tar": tarred(prefixed("x/") | prefixed("y/", PETS))}),
    "glob of tars": ("part-*.tar", lambda _: halves("part-{}.tar")),
    "glob of zips": ("part-*.zip", lambda _: halves("part-{}.zip")),
    "glob of gzips": ("*/a.tar.gz", lambda _: halves("{}/a.tar.gz")),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_archive_gives_the_bytes_of_its_folder(way, source, dest, of_folder, monkeypatch):
    given, make = WAYS[way]
    write_tree(source, make(monkeypatch))
    summary, (expected, shards) = inline.pack(source / given, dest, **OPTIONS), of_folder
    assert stored(dest) == shards
    assert (summary.ignored, summary.skipped) == (expected.ignored, expected.skipped)
    assert inline.work_files(snapshot(dest)) == []
    assert inline.pack(source / given, dest).status == "up_to_date"

    flip_bit(dest / "train-00001.tfrecord", 700)
    (dest / "val-00000.tfrecord").unlink()
    assert shardkit.repair(dest).ok
    assert stored(dest) == shards


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_a_new_archive_appends_only_its_new_images(name, source, dest, tmp_path):
    write_tree(source, {name: archived(name, PETS)})
    inline.pack(source / name, dest)
    more = {"cat/new.jpg": jpeg(1)} | PETS
    write_tree(source, {name: archived(name, more)})
    with pytest.raises(shardkit.ShardkitError, match=r"1 new \(cat/new.jpg\)"):
        inline.pack(source / name, dest)
    summary = inline.pack(source / name, dest, append=True)
    assert (summary.packed, summary.known) == (1, 9)
    assert inline.pack(source / name, dest, append=True).status == "up_to_date"
    assert inline.work_files(snapshot(dest)) == []
    shardkit.unpack(dest, tmp_path / "files")
    assert snapshot(tmp_path / "files") == more
    assert inline.pack(tmp_path / "files", dest, append=True).status == "up_to_date"

    write_tree(source, {name: archived(name, more | {"cat/0.jpg": jpeg(2)})})
    with pytest.raises(shardkit.ShardkitError, match=r"stand for another file"):
        inline.pack(source / name, dest, append=True)


def test_an_archive_outside_the_page_cache_gives_the_same_bytes(
    source, dest, of_folder, monkeypatch
):
    monkeypatch.setattr(fetching, "is_known_cached", lambda *_: False)
    write_tree(source, {"a.zip": zipped(FILES)})
    inline.pack(source / "a.zip", dest, **OPTIONS)
    assert stored(dest) == of_folder[1]


def test_a_folder_s_dataset_knows_its_images_in_an_archive(source, dest):
    write_tree(source, prefixed("in/", PETS) | {"a.tgz": tarred(PETS, "w:gz")})
    inline.pack(source / "in", dest)
    assert inline.pack(source / "a.tgz", dest).status == "up_to_date"


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_repair_follows_an_archive_that_moved_and_rebuilds_the_keys(name, source, dest):
    write_tree(source, {name: archived(name, prefixed("pets/", PETS))})
    inline.pack(source / name, dest, resize=8)
    whole = snapshot(dest, "*.tfrecord") | snapshot(dest, "keys/*")
    (dest / "keys/00001.parquet").unlink()
    assert shardkit.repair(dest).ok
    (source / name).rename(source / f"moved-{name}")
    (dest / "train-00000.tfrecord").unlink()
    assert not shardkit.repair(dest).ok
    assert shardkit.repair(dest, source=source / f"moved-{name}").ok
    assert snapshot(dest, "*.tfrecord") | snapshot(dest, "keys/*") == whole


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_a_list_finds_its_images_in_an_archive(name, source, dest, tmp_path):
    table = {"id": [*(n.removesuffix(".jpg") for n in PETS), "gone"], "label": [*"abc" * 3, "a"]}
    text = "id,label\n" + "".join(f"{a},{b}\n" for a, b in zip(*table.values(), strict=True))
    files = prefixed("images/", PETS) | {"list.csv": text.encode()}
    write_tree(source, files | {name: archived(name, files)})
    inline.pack(source / "list.csv", dest, image_root=source / "images", max_skipped=1)
    lists = {
        "file": source / "list.csv",
        "member": source / name / "list.csv",
        "table": pa.table(table),
    }
    for kind, listed in lists.items():
        options = {"image_root": source / name / "images", "max_skipped": 1}
        assert inline.pack(listed, tmp_path / kind, **options).skipped == {"missing": 1}
        (tmp_path / kind / "train-00000.tfrecord").unlink()
        assert shardkit.repair(tmp_path / kind).ok
        assert snapshot(tmp_path / kind, "*.tfrecord") == snapshot(dest, "*.tfrecord")
    with pytest.raises(shardkit.UsageError, match=f"Try --image-root .*{name}/images"):
        inline.pack(source / "list.csv", tmp_path / "no", image_root=source / name)


def test_archives_can_be_classes_or_name_splits(source, dest, tmp_path):
    write_tree(source, {f"{n}.tar": tarred({"1.jpg": jpeg(n)}) for n in ("cat", "dog")})
    with pytest.raises(
        shardkit.UsageError, match=r"different files named 1.jpg.*--archive-folders"
    ):
        inline.pack(source / "*.tar", dest)
    inline.pack(source / "*.tar", dest, archive_folders=True)
    assert inline.contents(dest) == {"train": {"cat/1.jpg": "cat", "dog/1.jpg": "dog"}}

    held_out = {"cat/x.jpg": jpeg(1), "dog/y.jpg": jpeg(2)}
    write_tree(source, {"pets-train.zip": zipped(PETS), "pets-val.zip": zipped(held_out)})
    inline.pack(source / "*.zip", tmp_path / "splits")
    assert inline.contents(tmp_path / "splits")["val"] == {"cat/x.jpg": "cat", "dog/y.jpg": "dog"}


def test_an_image_root_further_up_keeps_the_keys_of_two_archives_apart(source, dest):
    for day in ("mon", "tue"):
        write_tree(
            source, {f"{day}.zip": zipped({"cat/1.jpg": jpeg(day), "dog/1.jpg": jpeg(day, 9)})}
        )
        inline.pack(source / f"{day}.zip", dest, image_root=source, append=True)
    assert inline.contents(dest)["train"]["tue/dog/1.jpg"] == "dog"
    (dest / "train-00001.tfrecord").unlink()
    assert shardkit.repair(dest).ok


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_names_never_reach_the_file_system(name, source, dest, tmp_path):
    secret = write_tree(tmp_path, {"secret.jpg": jpeg("secret")})
    files = {"../../up.jpg": jpeg(1), f"{tmp_path}/absolute.jpg": jpeg(2), "a/../b.jpg": jpeg(3)}
    links = {"out.jpg": "../secret.jpg", "root.jpg": f"{tmp_path}/secret.jpg", "in.jpg": "b.jpg"}
    links |= {"loop.jpg": "loop.jpg"}
    if name == "a.zip":
        infos = {link: zipfile.ZipInfo(link) for link in links}
        for info in infos.values():
            info.external_attr = 0o120777 << 16
        others = {infos[link]: target for link, target in links.items()}
    else:
        others = {link: {"type": tarfile.SYMTYPE, "linkname": to} for link, to in links.items()}
    write_tree(source, {name: archived(name, files | others)})
    before = set(snapshot(tmp_path))
    inline.pack(source / name, dest, labels="none", max_skipped=3)
    assert {r.key: r.image for r in shardkit.open_dataset(dest)["train"]} == {
        "up.jpg": jpeg(1),
        f"{tmp_path}/absolute.jpg"[1:]: jpeg(2),
        "b.jpg": jpeg(3),
        "in.jpg": jpeg(3),
    }
    assert inline.skipped(dest) == dict.fromkeys(["out.jpg", "root.jpg", "loop.jpg"], "unreadable")
    assert {n for n in snapshot(tmp_path) if not n.startswith("dest/")} == before >= set(secret)


def test_a_hard_link_is_its_target_and_a_device_is_skipped(source, dest):
    others = {
        "2.jpg": {"type": tarfile.LNKTYPE, "linkname": "./1.jpg"},
        "3.jpg": {"type": tarfile.FIFOTYPE},
    }
    write_tree(source, {"a.tar": tarred({"./1.jpg": jpeg()} | others)})
    assert inline.pack(source / "a.tar", dest, max_skipped=1).packed == 2
    assert inline.skipped(dest) == {"3.jpg": "unreadable"}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_a_repeated_name_is_counted_if_equal_and_refused_if_not(name, source, dest):
    files = [*PETS.items(), ("README", b"1"), ("README", b"2")]
    write_tree(source, {name: archived(name, [*files, ("cat/0.jpg", jpeg(5))])})
    with pytest.raises(shardkit.ShardkitError, match=r"two different files named cat/0.jpg"):
        inline.pack(source / name, dest)
    write_tree(source, {name: archived(name, [*files, ("./cat/0.jpg", PETS["cat/0.jpg"])])})
    summary = inline.pack(source / name, dest)
    assert (summary.packed, summary.ignored) == (9, {"no extension": 1, "repeated": 2})


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_an_archive_that_is_cut_anywhere_is_refused(name, source, dest):
    data = archived(name, PETS)
    end = len(data.rstrip(b"\0")) if name == "a.tar" else len(data)
    for size in [0, *range(512, end, 512), end - 1]:
        write_tree(source, {name: data[:size]})
        with pytest.raises(shardkit.ShardkitError, match=r"is cut short"):
            inline.pack(source / name, dest)
    assert not (dest / "manifest.json").exists()


def test_a_tar_cut_inside_a_run_of_zeros_or_damaged_in_a_header_is_refused(source, dest):
    data = tarred({"1.jpg": jpeg(), "zeros.bmp": bytes(4096), "2.jpg": jpeg(2)})
    second = data.index(b"zeros.bmp")
    write_tree(source, {"cut.tar": data[: second + 2048], "bad.tar": data})
    flip_bit(source / "bad.tar", second + 3)
    with pytest.raises(shardkit.ShardkitError, match=r"ends in the middle of zeros.bmp"):
        inline.pack(source / "cut.tar", dest)
    with pytest.raises(shardkit.ShardkitError, match=f"no sound header at byte {second:,}"):
        inline.pack(source / "bad.tar", dest)


def with_entry_field(data, offset, value):
    """Change a field of the first entry in a zip's central directory."""
    at = data.index(b"PK\x01\x02") + offset
    return data[:at] + value + data[at + len(value) :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_entry_field(zipped(PETS), 8, b"\x01"), r"is encrypted \(cat/0.jpg"),
        (zipped(PETS, zipfile.ZIP_BZIP2), "compressed with bzip2"),
        (with_entry_field(zipped(PETS), 20, b"\0\0\0\x01"), "members overlap"),
        (zipped({}), "There are no images"),
    ],
    ids=["encrypted", "bzip2", "overlapping", "empty"],
)
def test_a_zip_that_cannot_be_read_is_refused_from_its_directory(data, message, source, dest):
    write_tree(source, {"a.zip": data})
    with pytest.raises(shardkit.ShardkitError, match=message):
        inline.pack(source / "a.zip", dest)
    assert not dest.exists()


def test_a_damaged_or_swelling_member_of_a_zip_costs_only_that_image(source, dest):
    data = zipped({"cat/liar.jpg": bytes(10**6), "cat/huge.jpg": bytes(10**6)} | PETS)
    write_tree(source, {"a.zip": with_entry_field(data, 24, b"\x64\0\0\0")})
    flip_bit(source / "a.zip", data.index(b"owl/8.jpg") + 400)
    assert inline.pack(source / "a.zip", dest, max_skipped=3, max_image_bytes=10**5).packed == 8
    reasons = {"cat/liar.jpg": "unreadable", "owl/8.jpg": "unreadable", "cat/huge.jpg": "too_large"}
    assert inline.skipped(dest) == reasons
    assert "inflates past the 100 bytes" in (dest / "skipped.jsonl").read_text()


def test_a_tar_that_inflates_or_nests_past_the_limits_is_refused(source, dest, monkeypatch):
    monkeypatch.setattr(streams, "FREE_BYTES", 10**6)
    deep = tarred(PETS)
    for _ in range(3):
        deep = tarred({"inner.tar": deep})
    swelling = gzip.compress(tarred({"a.jpg": bytes(10**7)}))
    write_tree(source, {"swelling.tgz": swelling, "deep.tar": deep})
    with pytest.raises(shardkit.ShardkitError, match=r"inflate to .* and the limit is"):
        inline.pack(source / "swelling.tgz", dest)
    with pytest.raises(shardkit.ShardkitError, match=r"more than 3 tars deep"):
        inline.pack(source / "deep.tar", dest)


def test_an_archive_that_changes_during_the_pack_stops_it(source, dest):
    write_tree(source, {"a.tar": tarred(PETS)})
    run = inline.planned(source / "a.tar", dest)
    write_tree(source, {"a.tar": tarred(dict(reversed(PETS.items())))})
    with pytest.raises(shardkit.StorageError, match=r"has changed at byte"):
        inline.finished(run)
    with pytest.raises(shardkit.ShardkitError, match=r"a different pack"):
        inline.pack(source / "a.tar", dest)
    assert inline.pack(source / "a.tar", dest, restart=True).packed == 9


def test_names_in_another_encoding_are_kept_or_decoded(source, dest, tmp_path):
    files = {"猫/1.jpg": jpeg(1), "犬/2.jpg": jpeg(2)}
    write_tree(source, {"a.tar": tarred(files, format=tarfile.GNU_FORMAT, encoding="shift_jis")})
    assert inline.pack(source / "a.tar", tmp_path / "escaped").packed == 2
    assert inline.pack(source / "a.tar", dest, encoding="shift_jis").classes == ["犬", "猫"]


def test_a_tar_whose_download_left_the_rest_as_zeros_is_refused(source, dest):
    data = tarred(PETS)
    write_tree(source, {"a.tar": data[: data.index(b"owl/8.jpg")] + bytes(5 << 20)})
    with pytest.raises(shardkit.ShardkitError, match=r"gap of zeros"):
        inline.pack(source / "a.tar", dest)


def test_a_dead_link_in_a_zip_does_not_make_side_files_of_its_texts(source, dest):
    link = zipfile.ZipInfo("latest")
    link.external_attr = 0o120777 << 16
    notes = {name.replace(".jpg", ".txt"): b"a note" for name in PETS}
    write_tree(source, {"a.zip": zipped(PETS | notes | {link: "gone"})})
    assert inline.pack(source / "a.zip", dest).packed == len(PETS)


def test_a_zip_of_zips_says_to_unpack_the_outer_one(source, dest):
    write_tree(source, {"a.zip": zipped({"train.zip": zipped(PETS)})})
    with pytest.raises(shardkit.ShardkitError, match=r"not read inside an archive"):
        inline.pack(source / "a.zip", dest)
