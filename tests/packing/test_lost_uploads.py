"""Cloud Storage may forget a resumable upload, which must then start over."""

import pytest

import shardkit
from shardkit.stages.commit import commit
from shardkit.stages.write import write_shard, write_tasks
from shardkit.storage.gcs import uploads
from tests.support import inline
from tests.support.sources import jpeg, write_tree


@pytest.fixture
def run(gcs, source, monkeypatch):
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 256 << 10)
    write_tree(source, {f"cat/{n}.jpg": jpeg(n) + bytes(100_000) for n in range(20)})
    return inline.planned(source, "gs://bucket/shards", anonymous=True)


@pytest.mark.parametrize("status", ["404", "410"])
def test_the_shard_is_written_again_and_counted_once(gcs, run, source, status):
    gcs.inject(status, lambda request: request.kind == "chunk" and request.body, times=2)
    ticks = []
    write_shard(*write_tasks(run), tick=ticks.append)
    commit(run)
    assert (sum(ticks), sum(tick < 0 for tick in ticks)) == (20, 2)
    train = shardkit.open_dataset("gs://bucket/shards", anonymous=True)["train"]
    assert [r.image == (source / r.key).read_bytes() for r in train] == [True] * 20


def test_a_service_that_drops_every_upload_fails_the_run(gcs, run):
    gcs.inject("410", lambda request: request.kind == "chunk" and request.body, times=100)
    with pytest.raises(shardkit.StorageError, match="was dropped"):
        inline.finished(run)
