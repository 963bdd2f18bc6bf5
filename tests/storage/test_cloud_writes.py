import random
from collections import Counter
from threading import Event

import pytest
from google.cloud import storage
from google_crc32c import value as crc32c

from shardkit.errors import Conflict, StorageError
from shardkit.storage.gcs import service, uploads
from tests.support.gcs_server import Faults
from tests.support.gcs_server.faults import PASSING
from tests.support.stores import write

DATA = random.Random(0).randbytes(2_500_000)
REQUESTS = 4  # to begin, and three chunks


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 1 << 20)


def stream(store, data=DATA):
    with store.writer("shard") as send:
        for at in range(0, len(data), 100_000):
            send(data[at : at + 100_000])


def test_a_small_file_costs_one_request(gcs, cloud):
    write(cloud, "index", b"small")
    assert [(r.kind, r.query["ifGenerationMatch"]) for r in gcs.log] == [("upload", "0")]


def test_a_large_file_goes_up_in_chunks_with_a_precondition_and_a_checksum(gcs, cloud):
    stream(cloud)
    assert Counter(request.kind for request in gcs.log) == {"begin": 1, "chunk": REQUESTS - 1}
    assert gcs.log[0].query["ifGenerationMatch"] == "0"
    assert gcs.log[-1].headers["x-goog-hash"].startswith("crc32c=")
    assert storage.Client().bucket("bucket").blob("shard").download_as_bytes() == DATA


@pytest.mark.parametrize("size", [0, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 2 << 20])
def test_sizes_at_the_edge_of_a_chunk_arrive_whole(gcs, cloud, size):
    write(cloud, "shard", DATA[:size])
    assert gcs.get("bucket", "shard") == DATA[:size]


def test_the_producer_goes_on_while_a_chunk_is_sent(gcs, cloud):
    produced, waits = Event(), []
    gcs.before = lambda request: waits.append(produced.wait(10))
    with cloud.writer("shard") as send:
        send(DATA)
        send(b"more")
        produced.set()
    assert all(waits)
    assert gcs.get("bucket", "shard") == DATA + b"more"


@pytest.mark.parametrize("fault", PASSING)
@pytest.mark.parametrize("step", range(REQUESTS))
def test_an_upload_survives_a_fault_at_any_step(gcs, cloud, fault, step):
    gcs.inject(fault, lambda _: len(gcs.log) > step, times=2)
    stream(cloud)
    assert gcs.log[step].fault == fault
    assert gcs.get("bucket", "shard") == DATA


def test_what_the_service_did_not_keep_is_sent_again(gcs, cloud):
    gcs.faults = Faults.failing(0.3, short_chunks=True)
    stream(cloud)
    assert gcs.get("bucket", "shard") == DATA


@pytest.mark.parametrize("fault", [*PASSING, "corrupt"])
def test_a_small_file_survives_a_fault(gcs, cloud, fault):
    gcs.inject(fault)
    write(cloud, "index", b"small")
    assert gcs.get("bucket", "index") == b"small"


def test_an_upload_damaged_on_the_way_never_becomes_an_object(gcs, cloud):
    gcs.inject("corrupt", lambda request: request.kind == "chunk")
    with pytest.raises(StorageError, match="CRC32C"):
        stream(cloud)
    assert gcs.names("bucket") == []


def test_an_abandoned_upload_is_cancelled(gcs, cloud):
    with pytest.raises(ZeroDivisionError), cloud.writer("shard") as send:
        send(DATA)
        raise ZeroDivisionError
    assert (gcs.names("bucket"), gcs.api.uploads) == ([], {})


def test_a_chunk_that_always_fails_ends_in_an_error(gcs, cloud, monkeypatch):
    monkeypatch.setattr(service, "RETRY_SECONDS", 0.05)
    gcs.inject("503", lambda request: request.kind == "chunk" and request.body, times=10_000)
    with pytest.raises(StorageError, match="kept failing"):
        stream(cloud)


def test_a_large_file_never_overwrites(gcs, cloud):
    gcs.put("bucket", "shard", b"first")
    with pytest.raises(Conflict):
        stream(cloud)
    assert gcs.get("bucket", "shard") == b"first"


def test_a_create_whose_reply_is_lost_lands_once(gcs, cloud):
    gcs.inject("lost")
    with pytest.raises(Conflict):
        cloud.create("claim", b"mine")
    assert cloud.read("claim") == b"mine"


@pytest.mark.parametrize("overwrite", [False, True])
def test_moves_and_deletes_survive_lost_replies(gcs, cloud, overwrite):
    pairs = [(f"work/{number}", f"done/{number}") for number in range(20)]
    for source, _ in pairs:
        gcs.put("bucket", source, source.encode())
    gcs.put("bucket", "done/", b"")
    gcs.faults = Faults(shares={"lost": 0.4}, page_size=7, short_pages=True)
    cloud.move(pairs, overwrite=overwrite)
    assert [gcs.get("bucket", target).decode() for _, target in pairs] == [s for s, _ in pairs]
    cloud.delete_tree("done")
    assert gcs.names("bucket") == []


def test_a_server_that_cannot_move_copies_and_deletes(gcs, cloud):
    gcs.put("bucket", "a", b"data")
    gcs.inject("501", lambda request: request.kind == "move")
    cloud.move([("a", "b")])
    assert (gcs.names("bucket"), gcs.get("bucket", "b")) == (["b"], b"data")


def test_a_server_whose_move_copies_and_then_answers_412_has_moved(gcs, cloud):
    gcs.put("bucket", "a", b"data")
    gcs.before = lambda request: request.kind == "move" and gcs.put("bucket", "b", b"data")
    cloud.move([("a", "b")], checksums={"b": (4, crc32c(b"data"))})
    assert (gcs.log[0].status, gcs.names("bucket")) == (412, ["b"])
    assert "media" not in {request.kind for request in gcs.log}
