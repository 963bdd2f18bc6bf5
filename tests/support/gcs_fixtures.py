"""The `gcs` fixture."""

import pytest

from tests.support.gcs_server import GcsServer


@pytest.fixture
def gcs(monkeypatch):
    """A running server with the empty bucket "bucket", which child processes also use."""
    with GcsServer() as server:
        server.make_bucket("bucket")
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        # Tests count requests, and on a busy machine any read may be late.
        monkeypatch.setenv("SHARDKIT_SECOND_REQUESTS", "0")
        yield server
