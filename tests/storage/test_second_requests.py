"""A late read is asked for again. Alone, a stalled one would take longer than these tests may."""

import threading
from http.client import HTTPMessage

import pytest

from shardkit.storage import Traffic
from shardkit.storage.gcs import connections, second_requests
from shardkit.storage.gcs.second_requests import SecondRequests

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
    # Nothing is repeated until the server has a request, so the first fault meets the first one.
    due = SecondRequests._due
    monkeypatch.setattr(SecondRequests, "_due", lambda self: due(self) if gcs.log else ())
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


def test_a_stall_is_got_past_with_no_allowance_left(gcs, store, monkeypatch):
    monkeypatch.setattr(second_requests, "_FIRST_ALLOWANCE", 0)
    gcs.inject("stall")
    assert store.read("a") == DATA


def test_a_second_request_that_loses_is_cut_off(gcs, store):
    gcs.faults.latency = 2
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


class Clockwork:
    """Reads on a clock that moves only in `wait`, and repeats that run at once, without threads."""

    def __init__(self, monkeypatch):
        self.now, self.traffic, self._requests = 1000.0, Traffic(), SecondRequests()
        self._requests._watching = True  # `wait` does the looking
        for module in (second_requests, connections):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(second_requests, "_started", lambda work: work() or True)

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        for _ in range(round(seconds / second_requests._LOOK_SECONDS)):
            self.now += second_requests._LOOK_SECONDS
            self._requests._look()

    def read(self, first, repeat=lambda: 503):
        """Read once. The first request runs `first(line)`, and others give `repeat`'s status."""
        lines = []

        def send(line):
            lines.append(line)
            status = repeat() if lines[1:] else first(line) or 200
            line.heard()
            return connections.Response(status, HTTPMessage(), b"")

        self._requests.first_answer(send, 100, self.traffic)


@pytest.fixture
def clock(monkeypatch):
    return Clockwork(monkeypatch)


def test_a_second_request_is_counted_before_it_can_be_answered(clock):
    counted = []
    clock.read(
        lambda _: clock.wait(0.3), lambda: counted.append(clock.traffic.second_requests) or 200
    )
    assert counted == [1]


@pytest.mark.parametrize(("gap", "repeats"), [(0.2, 0), (0.3, 1)])
def test_without_recent_reads_one_that_is_arriving_is_left_alone(clock, gap, repeats):
    def trickle(line):
        for _ in range(10):
            clock.wait(gap)
            line.heard()

    clock.read(trickle)
    assert clock.traffic.second_requests == repeats


@pytest.mark.parametrize(("seconds", "repeats"), [(0.3, 0), (0.55, 0), (0.65, 1)])
def test_reads_that_are_as_slow_as_recent_ones_are_not_repeated(clock, seconds, repeats):
    clock.read(lambda _: clock.wait(0.3))
    clock.traffic = Traffic()
    clock.read(lambda _: clock.wait(seconds))
    assert clock.traffic == Traffic(requests=repeats, second_requests=repeats)


def test_when_every_read_is_late_only_the_allowance_is_spent(clock, monkeypatch):
    monkeypatch.setattr(second_requests, "_OVERDRAFT_SECONDS", 60)

    def with_reads_open(count):
        return clock.read(lambda _: with_reads_open(count - 1)) if count else clock.wait(0.8)

    with_reads_open(50)
    assert clock.traffic.second_requests == int(2 + 0.03 * 50)
