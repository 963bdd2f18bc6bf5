"""A bucket or a token service that stops answering for a while, or answers at a crawl."""

import datetime
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading

import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError, TransportError

from shardkit.errors import StorageError
from shardkit.storage.gcs import connections, credentials, service
from shardkit.storage.threads import map_ahead, run_ahead
from tests.support.stores import listed
from tests.support.threads import watch_threads


def run_python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, **options)


def test_a_forked_child_rides_out_an_outage_from_its_first_request(gcs, cloud, monkeypatch):
    monkeypatch.setattr(service, "FIRST_CONTACT_SECONDS", -1)
    gcs.put("bucket", "a", b"x")
    cloud.read("a")
    gcs.inject("reset", times=3)
    child = multiprocessing.get_context("fork").Process(target=cloud.read, args=["a"])
    child.start()
    child.join()
    assert (child.exitcode, len(gcs.log)) == (0, 5)


def test_a_process_that_is_handed_a_store_rides_it_out_too(gcs, cloud):
    gcs.put("bucket", "a", b"x")
    gcs.inject("reset", times=2)
    worker = run_python(
        "import pickle, sys; from shardkit.storage.gcs import service\n"
        "service.FIRST_CONTACT_SECONDS = -1\n"
        "print(pickle.load(sys.stdin.buffer).read('a'))",
        stdin=subprocess.PIPE,
    )
    assert worker.communicate(pickle.dumps(cloud))[0] == b"b'x'\n"


def test_a_copy_in_the_users_own_process_still_fails_fast(gcs, cloud, monkeypatch):
    monkeypatch.setattr(service, "FIRST_CONTACT_SECONDS", -1)
    gcs.inject("reset")
    with pytest.raises(StorageError, match="Cannot reach"):
        pickle.loads(pickle.dumps(cloud)).read("a")


class Flaky(Credentials):
    """Fails as google-auth does once its own few tries are used up: as not retryable."""

    issued = failures = 0

    def refresh(self, request):
        if self.failures:
            self.failures -= 1
            raise RefreshError("503 from the token service", retryable=False)
        self.issued += 1
        self.token, self.expiry = f"token{self.issued}", None

    def expire_in(self, seconds):
        now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
        self.expiry = now + datetime.timedelta(seconds=seconds)


@pytest.fixture
def flaky(gcs, cloud, monkeypatch):
    """Credentials that have worked once."""
    flaky = Flaky()
    monkeypatch.setattr(service, "_credentials", lambda *_: flaky)
    gcs.make_bucket("bucket", tokens={"token1", "token2"}).put("a", b"x")
    cloud.read("a")
    return flaky


BOTH_CLIENTS = pytest.mark.parametrize("ask", [lambda s: s.read("a"), lambda s: s.children()])


@BOTH_CLIENTS
def test_a_token_serves_to_its_end_while_renewals_fail(gcs, cloud, flaky, monkeypatch, ask):
    monkeypatch.setattr(credentials, "_RENEWAL_PAUSE", 0)
    threads, flaky.failures = watch_threads(), 2
    flaky.expire_in(60)
    for _ in range(2):
        ask(cloud)
        assert gcs.log[-1].headers["authorization"] == "Bearer token1"
        threads(patience=30)
    ask(cloud)
    threads(patience=30)
    ask(cloud)
    assert gcs.log[-1].headers["authorization"] == "Bearer token2"


@BOTH_CLIENTS
def test_after_its_end_a_failed_renewal_is_tried_again(gcs, cloud, flaky, ask):
    flaky.failures = 3
    flaky.expire_in(-1)
    ask(cloud)
    assert gcs.log[-1].headers["authorization"] == "Bearer token2"


def test_a_renewal_that_never_works_ends_with_its_reason(cloud, flaky, monkeypatch):
    monkeypatch.setattr(service, "RETRY_SECONDS", 0.02)
    flaky.failures = 10**6
    flaky.expire_in(-1)
    with pytest.raises(StorageError, match=r"kept failing.*503 from the token.*were revoked"):
        cloud.read("a")


def test_a_worker_that_starts_in_an_outage_signs_in_after_it(cloud, flaky, monkeypatch):
    faults = [TransportError("no answer"), StorageError("Found no usable credentials")]

    def find(*_):
        if faults:
            raise faults.pop()
        return flaky

    monkeypatch.setattr(service, "_credentials", find)
    service._forget_services()  # as a fork does
    assert (cloud.read("a"), faults) == (b"x", [])


def test_a_reply_that_trickles_is_asked_for_again(gcs, cloud, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    gcs.put("bucket", name := "a" * 1000, data := bytes(1000))
    for kind in ("list", "media"):
        gcs.inject("trickle", lambda request, kind=kind: request.kind == kind)
    assert (cloud.children(), cloud.read(name)) == ([name], data)
    assert [request.fault for request in gcs.log] == ["trickle", None] * 2


def test_a_slow_but_steady_reply_may_take_as_long_as_it_needs(gcs, cloud, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.4)
    monkeypatch.setattr(connections, "_LEAST_BYTES_A_SECOND", 5)
    gcs.put("bucket", "a", data := bytes(60))
    gcs.inject("trickle")
    assert (cloud.read("a"), len(gcs.log)) == (data, 1)


def test_retrying_is_logged_once_it_lasts_and_not_for_every_try(gcs, cloud, monkeypatch, caplog):
    gcs.put("bucket", "a", b"x")
    for seconds, warnings in ((60, 0), (0, 1)):
        monkeypatch.setattr(service, "_QUIET_SECONDS", seconds)
        gcs.inject("503", times=3)
        cloud.read("a")
        assert len(caplog.messages) == warnings
    assert "gs://bucket/a" in caplog.text
    assert "HTTP 503" in caplog.text


@pytest.mark.parametrize("fault", ["stall", "503"])
@pytest.mark.parametrize(
    "inner",
    [
        lambda store: store.read_ranges([("a", 0, 2)] * 3),
        lambda store: store.fetch([("a", 2, 0)] * 3),
        lambda store: map_ahead(store.read, ["a"] * 3, threads=2),
        lambda store: map(listed, [store]),
    ],
    ids=["ranges", "fetch", "map_ahead", "listing"],
)
@pytest.mark.timeout(20)  # less than one stalled request takes
def test_leaving_nested_loops_does_not_wait_for_an_outage(gcs, cloud, fault, inner):
    gcs.put("bucket", "a", b"xy")
    asked, threads = threading.Event(), watch_threads()
    gcs.faults.shares, gcs.before = {fault: 1}, lambda _: asked.set()

    def items():
        yield "first"
        yield from inner(cloud)

    loop = run_ahead(run_ahead(items()))
    assert next(loop) == "first"
    asked.wait()
    loop.close()
    gcs.faults.shares = {"reset": 1}
    for connection in list(gcs.connections):
        gcs.loop.call_soon_threadsafe(connection.drop)
    assert threads(patience=10) == []  # and none goes on trying


@pytest.mark.timeout(25)  # less than one stalled request takes
def test_ctrl_c_ends_the_process_with_reads_and_an_upload_stalled(gcs):
    gcs.put("bucket", "a", b"xy")
    stalled = threading.Semaphore(0)
    gcs.inject("stall", lambda r: r.kind != "begin" and not stalled.release(), times=100)
    child = run_python(
        "from shardkit.storage import Access, open_store, threads\n"
        "store = open_store('gs://bucket', Access())\n"
        "left_open = threads.map_ahead(lambda n: n and store.read('a'), [0, 1], threads=2)\n"
        "next(left_open)\n"
        "with store.writer('b') as write:\n"
        "    write(bytes(17 << 20))\n"
        "    list(threads.run_ahead(store.read_ranges([('a', 0, 2)])))",
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        for _ in range(3):
            stalled.acquire()
        os.kill(child.pid, signal.SIGINT)
        assert child.communicate()[1].endswith(b"KeyboardInterrupt\n")
    finally:
        child.kill()
