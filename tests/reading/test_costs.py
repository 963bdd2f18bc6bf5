"""What a loader fetches, keeps and waits for."""

import json
import time
import tracemalloc
from threading import Barrier

import numpy as np
import pytest

import shardkit
from shardkit.format.index import open_parquet
from shardkit.loading import decoding
from shardkit.reading import key_tables
from shardkit.reading.offsets import read_offsets
from tests.support import inline
from tests.support.gcs_server import Faults
from tests.support.sources import flip_bit, jpeg, write_tree


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """One shard of 9,000 tiny records, and so an index of three row groups."""
    root = tmp_path_factory.mktemp("tiny")
    image = jpeg()
    names = [f"{n % 300}/ü{n}.jpg" for n in range(9000)]
    write_tree(root / "source", {name: image + b"%d" % n * (n % 9) for n, name in enumerate(names)})
    inline.pack(root / "source", root / "shards", check="header")
    return root / "shards"


def test_a_small_share_of_tiny_records_takes_only_part_of_the_index(tiny):
    whole = shardkit.open_dataset(tiny)["train"]
    records = {record.key: record for record in whole}
    share = (tiny / "train-00000.tfrecord").stat().st_size / 60
    assert (tiny / "index/train-00000.parquet").stat().st_size > share
    for rank in range(0, 60, 7):
        loader = shardkit.open_dataset(tiny)["train"].loader(50, rank=rank, world_size=60)
        for batch in loader:
            assert batch.images == [records[key].image for key in batch.keys]
            assert batch.labels.tolist() == [records[key].label for key in batch.keys]
        assert share * 0.9 < loader.stats.bytes < share * 1.5


def test_large_images_reach_the_decoder_uncopied_and_everyone_else_as_bytes(
    source, dest, monkeypatch
):
    write_tree(source, {f"{n}.jpg": jpeg(n, 200, 200) for n in range(4)})
    (source / "rows.csv").write_text(
        "path,label,n\n" + "".join(f"{n}.jpg,a,{n}\n" for n in range(4))
    )
    inline.pack(source / "rows.csv", dest)
    train, seen, decode = shardkit.open_dataset(dest)["train"], set(), decoding.decode_into
    monkeypatch.setattr(
        decoding, "decode_into", lambda *a: seen.update(map(type, a[1])) or decode(*a)
    )
    (borrowed,) = train.loader(4, image_size=8)
    assert (seen, borrowed.meta) == ({memoryview}, [{"n": int(key[0])} for key in borrowed.keys])
    (copied,) = train.loader(4, image_size=8, sample_transform=lambda i, r: (i, type(r.image)))
    assert np.array_equal(copied.images[0], borrowed.images)
    assert set(copied.images[1]) == set(map(type, next(iter(train.loader(4))).images)) == {bytes}


def test_a_later_epoch_fetches_no_index_again(uneven):
    loader = shardkit.open_dataset(uneven)["train"].loader(103)
    list(loader)
    first = loader.stats.bytes
    loader.set_epoch(1)
    list(loader)
    assert loader.stats.bytes - first == sum(p.stat().st_size for p in uneven.glob("*.tfrecord"))


def test_no_flipped_bit_in_an_unchecked_part_of_an_index_gives_another_record(copy, monkeypatch):
    monkeypatch.setattr("shardkit.loading.windows._Reader._is_index_worthwhile", lambda *_: False)
    path, split = copy / "index/train-00000.parquet", shardkit.open_dataset(copy)["train"]
    good, rows = read_offsets(split._shards, 0, np.arange(18)), np.arange(18)
    expected = [split[n].key for n in range(18)]
    column = open_parquet(path).metadata.row_group(0).column(2)
    misled = 0
    for at in range(column.data_page_offset, path.stat().st_size, 7):
        flip_bit(path, at)
        found = read_offsets(split._shards, 0, rows)
        if found and any(not np.array_equal(found[name], good[name]) for name in good):
            misled += 1
            with pytest.raises(shardkit.DamagedDataset, match="index of train-00000"):
                list(shardkit.open_dataset(copy)["train"].loader(18, shuffle=False))
        flip_bit(path, at)
    assert misled and next(iter(split.loader(18, shuffle=False))).keys == expected


def test_meta_counts_toward_the_memory_budget(source, dest):
    write_tree(source, dict.fromkeys([f"{n}.jpg" for n in range(1500)], jpeg()))
    rows = ({"path": f"{n}.jpg", "label": "a", "ids": [*range(300, 556)]} for n in range(1500))
    (source / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    inline.pack(source / "rows.jsonl", dest, check="header")
    loader = shardkit.open_dataset(dest)["train"].loader(5, memory="2MB")
    assert next(iter(loader)).meta[0] == {"ids": [*range(300, 556)]}
    tracemalloc.start()
    for _ in zip(range(20), loader, strict=False):
        time.sleep(0.01)  # lets the next window arrive
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6


def test_stats_name_what_a_step_waited_for(uneven, gcs):
    slow = shardkit.open_dataset(uneven)["train"].loader(103, transform=lambda _: time.sleep(0.02))
    list(slow)
    assert (slow.stats.steps, slow.stats.slowest.cause) == (1, "transform")

    gcs.make_bucket("bucket", folder=uneven)
    remote = shardkit.open_dataset("gs://bucket", anonymous=True)["train"].loader(50, image_size=8)
    gcs.log.clear()
    gcs.faults = Faults(latency=0.3)
    gcs.inject("503", lambda request: request.name.endswith(".tfrecord"))
    list(remote)
    stats = remote.stats
    assert (stats.steps, stats.slowest_step, stats.slowest.cause) == (2, 1, "storage")
    assert stats.slowest.storage > 0.6
    assert (stats.retries, stats.requests) == (1, len(gcs.log))
    assert "1 retry" in str(stats)


def test_a_first_get_asks_about_all_appends_at_once(source, dest, gcs, monkeypatch):
    for n in range(12):
        write_tree(source, {f"a/{n}.jpg": jpeg(n), f"z/{n}.jpg": jpeg(n)})
        inline.pack(source, dest, append=n > 0)
    gcs.make_bucket("bucket", folder=dest)
    train = shardkit.open_dataset("gs://bucket", anonymous=True)["train"]

    def once_all_have_asked(read):
        barrier = Barrier(12, timeout=30)
        return lambda *arguments: (barrier.wait(), read(*arguments))[1]

    for name in ("_footer", "_row_group"):
        monkeypatch.setattr(key_tables, name, once_all_have_asked(getattr(key_tables, name)))
    assert train.get("a/9.jpg").image == jpeg(9)  # within the bounds of every table
    assert "11 small shards" in shardkit.info(dest)["advice"][0]
