import os
import threading

import pytest

from shardkit.storage import Access, open_store
from shardkit.storage.local import sources
from tests.support.sources import write_tree


@pytest.mark.parametrize("cached_seconds", [-1, 60], ids=["slow", "cached"])
def test_files_come_in_order_and_none_stays_open(source, monkeypatch, cached_seconds):
    monkeypatch.setattr(sources, "_CACHED_SECONDS", cached_seconds)
    monkeypatch.setattr(sources, "_THREADED_BATCHES", 3)
    files = write_tree(source, {str(n): b"%d" % n for n in range(500)})
    wanted = [(name, len(data), 0) for name, data in files.items()]
    (source / "200").unlink()
    (source / "201").write_bytes(b"longer")
    read, readers = sources._read, []

    def watched(*arguments):
        readers.append(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(sources, "_read", watched)
    before = len(os.listdir("/dev/fd"))
    fetched = [getattr(f, "reason", f) for f in open_store(source, Access()).fetch(wanted)]
    assert fetched == list({**files, "200": "missing", "201": "changed"}.values())
    # Of 16 batches of 32, the slow disk's first four are probes. Then three in four go to threads.
    threaded = sum(thread is not threading.current_thread() for thread in readers)
    assert threaded == (9 * 32 if cached_seconds < 0 else 0)
    assert len(os.listdir("/dev/fd")) <= before
