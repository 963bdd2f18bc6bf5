import gzip
import io
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from google.cloud import storage

from shardkit.errors import Conflict, StorageError
from shardkit.format.index import open_parquet
from shardkit.storage import Access, Traffic, open_store, request_price
from shardkit.storage.gcs import connections, downloads, service
from shardkit.storage.gcs.connections import Connections
from shardkit.storage.gcs.service import MOST_IN_FLIGHT
from tests.support.gcs_server import Faults
from tests.support.stores import listed


def fill(gcs, count):
    contents = [b"object %d" % number for number in range(count)]
    wanted = [(str(n), len(d), gcs.put("bucket", str(n), d)) for n, d in enumerate(contents)]
    return wanted, contents


def fetch_all(store):
    rows = listed(store)
    wanted = [(name, row["size"], row["version"]) for name, row in rows.items()]
    return dict(zip(rows, store.fetch(wanted), strict=True))


def test_each_object_costs_one_pinned_get_and_many_are_in_flight(gcs, cloud):
    wanted, contents = fill(gcs, 150)
    gcs.faults.latency = 0.3
    assert list(cloud.fetch(wanted)) == contents
    assert Counter(request.kind for request in gcs.log) == {"media": 150}
    pins = {request.name: int(request.query["ifGenerationMatch"]) for request in gcs.log}
    assert pins == {name: generation for name, _, generation in wanted}
    assert 30 < gcs.most_in_flight <= MOST_IN_FLIGHT


def test_fetch_reads_only_so_many_bytes_ahead(gcs, cloud):
    generation = gcs.put("bucket", "big", bytes(size := 8 << 20))
    next(files := cloud.fetch([("big", size, generation)] * 100))
    files.close()
    assert len(gcs.log) <= 4


def test_stores_share_their_connections(gcs):
    gcs.put("bucket", "a/b", b"x")
    for _ in range(5):
        open_store("gs://bucket/a", Access()).read("b")
    assert len(gcs.connections) == 1


@pytest.mark.parametrize(
    "fault", ["408", "429", "500", "502", "503", "504", "reset", "lost", "cut", "corrupt", "stall"]
)
def test_a_passing_fault_is_retried(gcs, cloud, monkeypatch, fault):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    _, contents = fill(gcs, 1)
    for kind in ("list", "media"):
        gcs.inject(fault, lambda request, kind=kind: request.kind == kind, times=2)
    assert fetch_all(cloud) == {"0": contents[0]}
    assert sum(request.fault == fault for request in gcs.log) == 4


@pytest.mark.parametrize("fault", ["403", "503", "corrupt"])
def test_a_lasting_fault_is_an_error_and_never_a_skip(gcs, cloud, monkeypatch, fault):
    monkeypatch.setattr(service, "RETRY_SECONDS", 0.05)
    wanted, _ = fill(gcs, 1)
    gcs.faults.shares = {fault: 1}
    with pytest.raises(StorageError, match="gs://bucket/0"):
        list(cloud.fetch(wanted))


def test_a_metered_view_counts_retries_and_shares_the_connections(gcs, cloud):
    gcs.put("bucket", "a", b"abc")
    cloud.read("a")
    gcs.inject("503", times=2)
    cloud.metered(traffic := Traffic()).read("a")
    assert (traffic, len(gcs.connections)) == (Traffic(bytes=3, requests=3, retries=2), 1)


def test_concurrency_falls_under_push_back_and_recovers(gcs, cloud):
    wanted, contents = fill(gcs, 400)
    gcs.faults = Faults(latency=0.01, capacity=6)
    assert list(cloud.fetch(wanted)) == contents
    throttle = service.service_for(Access()).throttle
    assert throttle.limit < 32
    gcs.faults = Faults()
    list(cloud.fetch(wanted * 2))
    assert throttle.limit == MOST_IN_FLIGHT


def test_names_that_no_disk_allows_work_and_placeholders_are_left_out(gcs, cloud):
    names = ["a//b.jpg", "/lead.jpg", "a/../c.jpg", "./d.jpg", "a"]
    for name in [*names, "a/", "empty/"]:
        gcs.put("bucket", name, b"" if name.endswith("/") else name.encode())
    assert fetch_all(cloud) == {name: name.encode() for name in names}
    assert sorted(cloud.files("")) == sorted(names)
    assert cloud.children("empty") == []
    assert len(cloud.children("a", limit=1)) == 1


def test_a_404_for_an_object_that_is_there_never_skips_it(gcs, cloud):
    generation = gcs.put("bucket", "file", b"x")
    gcs.inject("404", lambda request: request.kind == "media")
    with pytest.raises(StorageError, match="exists, but its download"):
        list(cloud.fetch([("file", 1, generation)]))


@pytest.mark.parametrize("no_transform", [False, True])
def test_a_gzip_encoded_object_reads_as_its_content_by_every_path(gcs, cloud, no_transform):
    gcs.put("bucket", "file", data := b"0123456789" * 100, gzip=True)
    gcs.buckets["bucket"].objects["file"].no_transform = no_transform
    for start in (3, 995, 2000):  # within the stored bytes, past them, and past the content
        assert cloud.range_reader("file")(start, 9) == data[start : start + 9]
    gcs.inject("corrupt", lambda request: request.kind == "media")
    assert fetch_all(cloud) == {"file": data}
    assert cloud.read("file") == cloud.open("file").read() == data
    assert cloud.range_reader("file")(995, 10) == b"56789"
    assert storage.Client().bucket("bucket").blob("file").download_as_bytes() == data


def test_a_gz_file_without_the_encoding_is_left_as_it_is(gcs, cloud):
    gcs.put("bucket", "list.csv.gz", data := gzip.compress(b"path"))
    assert cloud.read("list.csv.gz") == data


def test_false_or_endless_gzip_is_unreadable(gcs, cloud, monkeypatch):
    monkeypatch.setattr(downloads, "LARGEST_INFLATED_SOURCE", 1000)
    gcs.put("bucket", "endless", bytes(1001), gzip=True)
    gcs.buckets["bucket"].put("false", b"plain", "gzip")
    assert [why.reason for why in fetch_all(cloud).values()] == ["unreadable"] * 2
    with pytest.raises(StorageError, match="does not inflate"):
        cloud.read("false")


def test_a_row_group_is_read_without_the_rest_of_its_file(gcs, cloud):
    rng = random.Random(0)
    table = pa.table({"data": [rng.randbytes(1000) for _ in range(4000)]})
    pq.write_table(table, sink := io.BytesIO(), row_group_size=100)
    gcs.put("bucket", "table", sink.getvalue())
    rows = open_parquet(cloud.open("table")).read_row_group(7, use_threads=False)
    assert rows == table.slice(700, 100)
    assert len(gcs.log) <= 4
    assert sum(request.sent for request in gcs.log) < sink.tell() / 10


def test_reading_line_by_line_takes_few_requests(gcs, cloud):
    gcs.put("bucket", "list", (line := "x" * 99 + "\n").encode() * 40_000)
    assert list(io.TextIOWrapper(cloud.open("list"))) == [line] * 40_000
    assert len(gcs.log) < 12


def test_an_open_file_never_mixes_two_generations(gcs, cloud):
    gcs.put("bucket", "file", b"old old")
    file = cloud.open("file")
    assert file.read(3) == b"old"
    gcs.put("bucket", "file", b"new new")
    with pytest.raises(Conflict):
        file.read()


def test_a_million_reads_and_a_thousand_writes_cost_about_forty_cents():
    assert request_price(1_000_000, 1000) == pytest.approx(0.405)


def test_connections_that_are_dropped_close_their_sockets(gcs):
    pool = Connections(gcs.environment()["STORAGE_EMULATOR_HOST"], requests.Session())
    pool.request("GET", "/storage/v1/b/bucket/o", {})
    ((connection, _),) = pool._idle
    socket = connection.sock
    del pool
    assert socket.fileno() == -1
