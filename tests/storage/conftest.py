import pytest

from shardkit.storage import Access, open_store, store
from shardkit.storage.gcs import service


@pytest.fixture(autouse=True)
def fresh_services(monkeypatch):
    """Each test signs in anew, and pauses between tries for a millisecond or so."""
    monkeypatch.setattr(service, "_services", {})
    monkeypatch.setattr(service, "_answered", set())
    monkeypatch.setattr(service, "_next_warning", 0.0)
    monkeypatch.setattr(store, "_is_worker", False)
    monkeypatch.setattr(service, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(service, "_LONGEST_PAUSE", 0.05)


@pytest.fixture
def cloud(gcs):
    return open_store("gs://bucket", Access())
