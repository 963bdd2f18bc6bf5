"""Packing from and to buckets, end to end. A clean local pack is the judge."""

import json
from collections import Counter

import pytest
from gcp_storage_emulator.server import create_server
from google.cloud import storage

import shardkit
from shardkit.errors import StorageError
from shardkit.storage import Access, open_store
from shardkit.storage.gcs import uploads
from tests.support.gcs_server import Faults
from tests.support.sources import class_names, jpeg, write_tree
from tests.support.stores import ODD_NAMES, write

SOURCE, DEST = "gs://bucket/in", "gs://bucket/out"
IMAGES = {name: jpeg(name, 16 + number % 40) for number, name in enumerate(class_names(90))}
OPTIONS = {"num_shards": 3, "workers": 1}


def upload(gcs, files, prefix="in/"):
    for name, data in files.items():
        gcs.put("bucket", prefix + name, data)


def shards(location):
    store = open_store(location, Access())
    names = [name for name in store.files("") if name.startswith(("train-", "index/"))]
    return {name: store.read(name) for name in names}


def images(location):
    return {record.key: record.image for record in shardkit.open_dataset(location)["train"]}


def image_requests(gcs):
    return Counter(request.kind for request in gcs.log if request.name.endswith(".jpg"))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """The source on disk, and the shards and indexes of its pack."""
    root = tmp_path_factory.mktemp("local")
    write_tree(root / "in", IMAGES)
    shardkit.pack(root / "in", root / "out", **OPTIONS)
    expected = shards(root / "out")
    assert len(expected) == 9
    return root / "in", expected


@pytest.mark.parametrize(("source", "target"), [(SOURCE, DEST), (SOURCE, None), (None, DEST)])
def test_any_mix_of_disk_and_bucket_gives_the_same_bytes(gcs, local, dest, source, target):
    upload(gcs, IMAGES)
    shardkit.pack(source or local[0], target or dest, **OPTIONS)
    assert shards(target or dest) == local[1]
    assert images(target or dest) == IMAGES


@pytest.mark.parametrize(("share", "workers"), [(0.05, 2), (0.2, 1)])
def test_failing_requests_change_no_byte_and_skip_no_image(gcs, local, share, workers):
    upload(gcs, IMAGES)
    gcs.faults = Faults.failing(share, page_size=20, short_pages=True)
    shardkit.pack(SOURCE, DEST, **OPTIONS | {"workers": workers})
    assert any(request.fault for request in gcs.log)
    assert shards(DEST) == local[1]
    assert images(DEST) == IMAGES


def test_losing_the_first_reply_to_every_write_changes_nothing(gcs, local):
    upload(gcs, IMAGES)
    seen = set()

    def first_try(request):
        key = request.kind, request.name, request.body.partition(b"{")[2].partition(b"}")[0]
        new = request.method != "GET" and key not in seen
        if new:
            seen.add(key)
        return new

    gcs.inject("lost", first_try, times=200)
    shardkit.pack(SOURCE, DEST, **OPTIONS)
    assert {kind for kind, _, _ in seen} == {"upload", "move", "delete"}
    assert shards(DEST) == local[1]
    assert images(DEST) == IMAGES


def test_an_image_costs_one_get_and_no_request_for_metadata(gcs, dest):
    upload(gcs, IMAGES)
    shardkit.pack(SOURCE, dest, **OPTIONS)
    assert image_requests(gcs) == {"media": len(IMAGES)}
    assert len(gcs.log) <= len(IMAGES) + 8


def test_a_dry_run_reads_no_image_and_writes_nothing(gcs):
    upload(gcs, IMAGES)
    shardkit.pack(SOURCE, DEST, dry_run=True, **OPTIONS)
    assert image_requests(gcs) == {}
    assert {request.method for request in gcs.log} == {"GET"}


def test_opening_reads_only_the_manifest_and_a_record_is_one_ranged_get(gcs, local):
    shardkit.pack(local[0], DEST, **OPTIONS)
    gcs.log.clear()
    train = shardkit.open_dataset(DEST)["train"]
    assert len(train) == len(IMAGES)
    assert [(r.kind, r.name) for r in gcs.log] == [("media", "out/manifest.json")]
    train[0]
    gcs.log.clear()
    record = train[7]
    assert record.image == IMAGES[record.key]
    assert [(r.name, r.status) for r in gcs.log] == [("out/train-00000.tfrecord", 206)]


def test_a_prefix_does_not_take_in_a_longer_one(gcs, dest):
    upload(gcs, {"cat/a/1.jpg": jpeg(1), "cats/a/2.jpg": jpeg(2), "cat.jpg": jpeg(3)}, "")
    shardkit.pack("gs://bucket/cat", dest, workers=1)
    assert images(dest) == {"a/1.jpg": jpeg(1)}


def test_placeholders_gzip_and_odd_names_work(gcs):
    files = {f"cat/{name}": jpeg(name) for name in [*ODD_NAMES, "a//b.jpg"] if name[0] != "."}
    upload(gcs, files | {"": b"", "cat/": b"", "empty/": b""})
    gcs.put("bucket", "in/cat/zipped.jpg", jpeg(0), gzip=True)
    shardkit.pack(SOURCE, DEST, labels="top", workers=1)
    expected = {name.replace("\\", "\\x5c"): data for name, data in files.items()}
    assert images(DEST) == expected | {"cat/zipped.jpg": jpeg(0)}
    assert list(shardkit.open_dataset(DEST).classes) == ["cat"]


def test_an_object_deleted_or_replaced_after_listing_is_skipped_with_that_reason(gcs, dest):
    upload(gcs, IMAGES)

    def meddle(request):
        if (request.kind, request.name) == ("media", "in/cat/0.jpg"):
            gcs.delete("bucket", request.name)
        elif request.name == "in/dog/1.jpg":
            gcs.put("bucket", request.name, IMAGES["dog/1.jpg"])

    gcs.before = meddle
    shardkit.pack(SOURCE, dest, **OPTIONS)
    skips = map(json.loads, (dest / "skipped.jsonl").read_text().splitlines())
    reasons = {skip["key"]: skip["reason"] for skip in skips}
    assert reasons == {"cat/0.jpg": "missing", "dog/1.jpg": "changed"}
    assert images(dest).keys() == IMAGES.keys() - reasons.keys()


def test_a_forbidden_image_fails_the_run_and_a_rerun_finishes_it(gcs, local):
    upload(gcs, IMAGES)
    gcs.inject("403", lambda request: request.name == "in/owl/2.jpg")
    with pytest.raises(StorageError, match="No permission for gs://bucket/in/owl/2"):
        shardkit.pack(SOURCE, DEST, **OPTIONS)
    assert shards(DEST) == {}
    shardkit.pack(SOURCE, DEST, **OPTIONS)
    assert shards(DEST) == local[1]


@pytest.mark.parametrize("ends", [("gs://absent/in", DEST), (SOURCE, "gs://absent/out")])
def test_a_missing_bucket_is_named_before_any_image_is_read(gcs, ends):
    upload(gcs, IMAGES)
    with pytest.raises(StorageError, match="bucket gs://absent does not exist"):
        shardkit.pack(*ends, **OPTIONS)
    assert image_requests(gcs) == {}


def test_gcp_storage_emulator_agrees(gcs, dest, source, monkeypatch):
    files = write_tree(source, {name: jpeg(name, 640, 480) for name in class_names(3)})
    shardkit.pack(source, dest, workers=1)
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 256 << 10)
    emulator = create_server("127.0.0.1", 0, in_memory=True, default_bucket="bucket")
    emulator.start()
    try:
        port = emulator._api._httpd.server_port
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        bucket = storage.Client().bucket("bucket")
        for name, data in files.items():
            bucket.blob(f"in/{name}").upload_from_string(data, "image/jpeg")
        shardkit.pack(SOURCE, DEST, workers=1)
        assert shards(DEST) == shards(dest)
        assert images(DEST) == files
        write(open_store(DEST, Access()), "resumable", data := b"".join(files.values()))
        assert len(data) > uploads.CHUNK_BYTES
        assert bucket.blob("out/resumable").download_as_bytes() == data
    finally:
        emulator.stop()
