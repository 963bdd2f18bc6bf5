"""A late read is asked for again. Alone, a stalled one would take longer than these tests may."""

import threading

import pytest

from shardkit.storage import Traffic
from shardkit.storage.gcs import second_requests

pytestmark = pytest.mark.timeout(20)

DATA = bytes(range(100))
READS = {
    "whole": lambda store: store.read("a"),
    "range": lambda store: store.range_reader("a")(0, 100),
    "ahead": lambda store: b"".join(store.read_ranges([("a", 0, 100)])),
    "fetch": lambda store: b"".join(store.fetch([("a", 100, 0)])),
    "open": lambda store: store.open("a").read(),  # which begins with a request for metadata
}


@pytest.fixture
def store(gcs, cloud, monkeypatch):
    monkeypatch.delenv("SHARDKIT_SECOND_REQUESTS")
    monkeypatch.setattr(second_requests, "_FIRST_LATE_SECONDS", 0.05)
    gcs.put("bucket", "a", DATA)
    return cloud.metered(Traffic())


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("faults", ["stall", "stall stall", "stall 503", "stall cut"])
def test_the_very_first_read_gets_past_a_stall_and_a_failed_second_request(
    gcs, store, read, faults
):
    for fault in faults.split():
        gcs.inject(fault)
    assert read(store) == DATA
    assert store.traffic.second_requests >= len(faults.split())
    assert (store.traffic.retries, store.traffic.bytes) == (0, len(DATA))


def test_a_stall_is_late_against_recent_reads_of_any_size(gcs, store, monkeypatch):
    monkeypatch.setattr(second_requests, "_FIRST_LATE_SECONDS", 60)
    gcs.put("bucket", "large", data := bytes(1 << 20))
    store.read("a")
    gcs.inject("stall")
    assert store.range_reader("large")(0, len(data)) == data


def test_a_trickle_is_late_against_recent_reads(gcs, store, monkeypatch):
    monkeypatch.setattr(second_requests._Read, "silence", lambda *_: 0)
    gcs.put("bucket", "a", data := bytes(10_000))
    read = store.range_reader("a")
    read(0, len(data))
    gcs.inject("trickle")
    assert read(0, len(data)) == data


def test_without_recent_reads_one_that_is_arriving_is_left_alone(gcs, store, monkeypatch):
    monkeypatch.setattr(second_requests, "_FIRST_LATE_SECONDS", 0.4)
    gcs.inject("trickle")
    assert (store.range_reader("a")(0, 80), len(gcs.log)) == (DATA[:80], 1)


def test_reads_that_are_as_slow_as_recent_ones_are_not_repeated(gcs, store, monkeypatch):
    monkeypatch.setattr(second_requests, "_FIRST_ALLOWANCE", 0)
    monkeypatch.setattr(second_requests, "_OVERDRAFT_SECONDS", 60)
    monkeypatch.setattr(second_requests, "_EARNED_BY_A_READ", 0.5)  # none for the first read
    gcs.faults.latency = 0.3
    for _ in range(3):
        store.range_reader("a")(0, 1)
    assert store.traffic == Traffic(bytes=3, requests=3)


def test_when_every_read_is_late_only_the_allowance_is_spent(gcs, store, monkeypatch):
    monkeypatch.setattr(second_requests, "_OVERDRAFT_SECONDS", 60)
    gcs.faults.latency = 0.8
    assert list(store.fetch([("a", 100, 0)] * 50)) == [DATA] * 50
    assert store.traffic.second_requests == int(2 + 0.03 * 50)


def test_a_stall_is_got_past_with_no_allowance_left(gcs, store, monkeypatch):
    monkeypatch.setattr(second_requests, "_FIRST_ALLOWANCE", 0)
    gcs.inject("stall")
    assert store.read("a") == DATA


def test_a_second_request_that_loses_is_cut_off(gcs, store):
    gcs.faults.latency = 0.3
    gcs.inject("stall", lambda _: len(gcs.log) > 1, times=3)
    assert store.read("a") == DATA
    assert store.traffic.second_requests
    for thread in threading.enumerate():
        if thread.name == "second-requests":
            thread.join()


def test_a_second_answer_is_checked_like_any_other(gcs, store):
    gcs.inject("stall")
    gcs.inject("corrupt")
    assert (store.read("a"), store.traffic.retries) == (DATA, 1)
