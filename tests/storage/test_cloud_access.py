"""Credentials, permissions, TLS and proxies. Credentials are mocks, and servers are on loopback."""

import datetime
import select
import socket
import socketserver
import threading
from unittest.mock import Mock

import google.auth
import pytest
import requests
from google.auth.compute_engine import _metadata
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError

from shardkit.errors import NotFound, StorageError, UsageError
from shardkit.storage import Access, open_store
from shardkit.storage.gcs import credentials, failures, service, uploads
from tests.support.gcs_server import GcsServer
from tests.support.gcs_server.tls import write_certificate
from tests.support.stores import listed, write

find_credentials = google.auth.default
ACTIONS = {
    "stat": lambda store: store.stat("a"),
    "children": lambda store: store.children(),
    "read": lambda store: store.read("a"),
    "range": lambda store: store.range_reader("a")(0, 1),
    "fetch": lambda store: list(store.fetch([("a", 1, 0)])),
    "scan": listed,
    "create": lambda store: store.create("b", b"x"),
    "stream": lambda store: write(store, "c", bytes(300_000)),
    "move": lambda store: store.move([("a", "d")]),
    "delete": lambda store: store.delete(["a"]),
}
every_action = pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch):
    missing = DefaultCredentialsError("Your default credentials were not found. To set up...")
    monkeypatch.setattr(google.auth, "default", Mock(side_effect=missing))
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 256 << 10)


class Tokens(Credentials):
    issued = 0
    revoked = False

    def refresh(self, request):
        if self.revoked:
            raise RefreshError("invalid_grant")
        self.issued += 1
        self.token, self.expiry = f"token{self.issued}", None


@pytest.fixture
def tokens(gcs, monkeypatch):
    monkeypatch.setattr(service, "_credentials", lambda *_: tokens)
    gcs.make_bucket("bucket", tokens={"token1"}).put("a", b"x")
    return (tokens := Tokens())


def test_without_credentials_the_message_says_how_to_sign_in(gcs, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setattr(service, "Client", None)  # nothing may be contacted
    with pytest.raises(StorageError, match=r"application-default login.*--anonymous"):
        list(open_store("gs://bucket", Access()).fetch([("a", 1, 0)] * 100))
    assert google.auth.default.call_count == 1


@pytest.fixture
def unanswered(tmp_path, monkeypatch):
    """The library's own search on a machine with no credentials. Nothing is sent."""
    monkeypatch.setattr(socket.socket, "connect", Mock(side_effect=AssertionError))
    monkeypatch.setattr(requests.Session, "send", send := Mock(side_effect=requests.ConnectTimeout))
    monkeypatch.setattr(google.auth, "default", find_credentials)
    monkeypatch.setattr(_metadata, "_NO_GCE_CHECK", False)
    monkeypatch.setattr(_metadata, "_GCE_PRODUCT_NAME_FILE", tmp_path / "product")
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    return send


def test_elsewhere_than_at_google_a_metadata_server_is_asked_for_once(unanswered):
    with pytest.raises(StorageError, match=r"none are set up.*application-default login"):
        credentials.default_credentials()
    assert unanswered.call_count == 1


def test_at_google_a_late_metadata_server_is_waited_for(unanswered, tmp_path):
    (tmp_path / "product").write_text("Google Compute Engine")
    assert isinstance(credentials.default_credentials(), google.auth.compute_engine.Credentials)


@pytest.mark.parametrize("name", ["absent.json", "broken.json", ""])
def test_a_bad_credentials_file_is_named(unanswered, tmp_path, monkeypatch, name):
    (tmp_path / "broken.json").write_text("{")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / name))
    with pytest.raises(StorageError, match=f"no usable.*{tmp_path / name}"):
        credentials.default_credentials()
    assert not unanswered.called


def test_credentials_of_another_cloud_get_one_message(cloud, tokens):
    tokens._universe_domain = "example.test"
    with pytest.raises(StorageError, match=r"Cannot use.*example\.test"):
        cloud.read("a")


@pytest.mark.parametrize(
    ("message", "cure"),
    [
        ("Provided scope(s) are not authorized", "cloud-platform scope"),
        ("Caller does not have serviceusage.services.use access", "serviceUsageConsumer"),
        ("Object 'b/a' is subject to bucket's retention policy", "then copy the dataset"),
    ],
)
def test_a_403_that_no_role_on_the_bucket_cures_names_its_own_cure(message, cure):
    said = str(failures.explain(failures.Refused(403, message), "b", "a", anonymous=False))
    assert cure in said
    assert "objectUser" not in said


@pytest.mark.parametrize(
    ("url", "project"),
    [("gs://bucket/\udcff", None), ("gs://bucket/a\nb", None), ("gs://bucket", "\udcff")],
)
def test_an_address_that_cannot_be_sent_is_wrong_usage(url, project):
    with pytest.raises(UsageError, match="does not take"):
        open_store(url, Access(billing_project=project))


def test_a_name_that_is_not_utf_8_gets_one_message(cloud):
    for action in (cloud.stat, cloud.children, lambda name: cloud.delete([name])):
        with pytest.raises(StorageError, match="only UTF-8"):
            action("\udcff")
    for size in (1, 300_000):
        with pytest.raises(StorageError, match="only UTF-8"):
            write(cloud, "\udcff", bytes(size))


@every_action
def test_a_missing_bucket_is_not_a_missing_file(gcs, action):
    with pytest.raises(StorageError, match="bucket gs://absent does not exist") as caught:
        action(open_store("gs://absent/in", Access()))
    assert not isinstance(caught.value, NotFound)


def test_a_404_that_does_not_say_what_is_missing_is_looked_into(gcs, cloud):
    gcs.inject("404", lambda request: request.kind == "metadata", times=2)
    assert cloud.stat("a") is None
    with pytest.raises(StorageError, match="bucket gs://absent does not exist"):
        open_store("gs://absent", Access()).stat("a")


@every_action
def test_no_permission_names_the_role_and_is_not_retried(gcs, cloud, action):
    gcs.faults.shares = {"403": 1}
    with pytest.raises(StorageError, match=r"No permission.*roles/storage.objectViewer"):
        action(cloud)
    assert len(gcs.log) == 1


@every_action
def test_requester_pays_needs_a_billing_project(gcs, cloud, action):
    gcs.make_bucket("bucket", requester_pays=True).put("a", b"x")
    with pytest.raises(StorageError, match="--billing-project"):
        action(cloud)
    action(open_store("gs://bucket", Access(billing_project="payer")))
    assert gcs.log[1].query["userProject"] == "payer"


def test_anonymous_use_of_a_private_bucket_says_to_sign_in(gcs):
    gcs.make_bucket("bucket", tokens={"secret"})
    with pytest.raises(StorageError, match="Leave out --anonymous"):
        open_store("gs://bucket", Access(anonymous=True)).read("a")


@pytest.mark.parametrize("url", ["gs://Photos/x", "gs://a b", "gs://photos-", "gs://b?x=1/y"])
def test_an_impossible_bucket_name_is_wrong_usage(url):
    with pytest.raises(UsageError, match="not a bucket's name"):
        open_store(url, Access())


def test_an_expired_token_is_renewed_once_for_all_threads(gcs, cloud, tokens):
    cloud.read("a")
    tokens.expiry = datetime.datetime(2000, 1, 1)
    gcs.buckets["bucket"].tokens = {"token2"}
    assert list(cloud.fetch([("a", 1, 0)] * 50)) == [b"x"] * 50
    assert (tokens.issued, {request.status for request in gcs.log}) == (2, {200})


@every_action
def test_a_refused_token_is_renewed(gcs, cloud, tokens, action):
    gcs.buckets["bucket"].tokens = {"token2"}
    action(cloud)
    assert [request.status < 300 for request in gcs.log[:2]] == [False, True]


@pytest.mark.parametrize("action", [ACTIONS["read"], ACTIONS["stat"]])
@pytest.mark.parametrize("revoked", [False, True])
def test_useless_credentials_say_how_to_sign_in(gcs, cloud, tokens, action, revoked):
    gcs.buckets["bucket"].tokens, tokens.revoked = set(), revoked
    with pytest.raises(StorageError, match="application-default login"):
        action(cloud)


def test_an_endpoint_that_never_answers_is_given_up_early(cloud, monkeypatch):
    monkeypatch.setattr(service, "FIRST_CONTACT_SECONDS", 0.02)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(StorageError, match=r"Cannot reach http://127\.0\.0\.1"):
            cloud.read("a")


@pytest.fixture
def secure(gcs, tmp_path, monkeypatch):
    certificate = write_certificate(tmp_path / "server.pem")
    with GcsServer(certificate=certificate) as server:
        server.put("bucket", "a", b"x")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        yield server


@pytest.mark.parametrize("action", [ACTIONS["read"], ACTIONS["stat"]])
def test_an_unknown_certificate_is_refused(secure, cloud, tmp_path, monkeypatch, action):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(write_certificate(tmp_path / "other.pem")))
    with pytest.raises(StorageError, match="not trusted"):
        action(cloud)
    assert secure.log == []


@pytest.mark.timeout(20)  # less than the stalled request takes
def test_a_second_request_cuts_off_a_stalled_one_under_tls(secure, cloud, monkeypatch):
    monkeypatch.delenv("SHARDKIT_SECOND_REQUESTS")
    secure.inject("stall")
    assert cloud.read("a") == cloud.read("a") == b"x"


def test_tls_goes_through_the_proxy_that_the_environment_names(secure, cloud, monkeypatch):
    heads, port = [], int(secure.url.rpartition(":")[2])

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            heads.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            with socket.create_connection(("127.0.0.1", port)) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {far: self.connection, self.connection: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.TCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://me:pw@127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.delenv("no_proxy")
        monkeypatch.delenv("NO_PROXY", raising=False)
        assert cloud.read("a") == b"x"
    assert heads[0].startswith(f"CONNECT 127.0.0.1:{port} ")
    assert "Proxy-Authorization: Basic bWU6cHc=" in heads[0]
