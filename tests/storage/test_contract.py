"""The promises of `Store`, held against local disk and Cloud Storage alike."""

import copy
import io
import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google_crc32c import value as crc32c

from shardkit.errors import Conflict, NotFound, StorageError
from shardkit.format.index import open_parquet
from shardkit.storage import Access, Excerpt, Traffic, listing, open_store
from tests.support.stores import ODD_NAMES, Faults, Killed, listed, write


@pytest.fixture(params=["local", "cloud"])
def store(request, tmp_path):
    if request.param == "local":
        return open_store(tmp_path / "root", Access())
    request.getfixturevalue("gcs")
    return open_store("gs://bucket/root", Access())


def names(store):
    return sorted(name for name in store.files("") if not name.startswith(".shardkit/"))


@pytest.mark.parametrize("data", [b"", b"x", b"\r\n--" + bytes(range(256)) + b"\r\n"])
def test_what_is_created_reads_back(store, data):
    store.create("a/b", data)
    assert store.read("a/b") == data
    assert store.stat("a/b").size == len(data)


def test_a_missing_file_is_not_found_by_any_reader(store):
    store.create("folder/file", b"x")
    assert store.stat("nothing") is store.stat("folder") is store.stat("") is None
    for read in (
        store.read,
        store.read_versioned,
        store.open,
        lambda n: store.range_reader(n)(0, 1),
    ):
        with pytest.raises(NotFound, match="root/nothing"):
            read("nothing")


def test_exactly_one_of_many_creators_wins(store):
    def create(number):
        with suppress(Conflict):
            store.create("claim", b"%d" % number)
            return number

    with ThreadPoolExecutor(8) as pool:
        winners = [number for number in pool.map(create, range(8)) if number is not None]
    assert winners == [int(store.read("claim"))]


def test_replace_works_only_over_the_content_that_was_read(store):
    store.create("manifest", b"one")
    _, token = store.read_versioned("manifest")
    store.replace("manifest", b"two", token)
    with pytest.raises(Conflict):
        store.replace("manifest", b"three", token)
    data, token = store.read_versioned("manifest")
    assert data == b"two"
    store.delete(["manifest"])
    with pytest.raises(Conflict):
        store.replace("manifest", b"four", token)


def test_children_and_files_stay_inside_their_folder(store):
    for name in ("cat/1", "cat/2", "cat/deep/3", "cats/4", "cat.txt"):
        write(store, name, b"abc")
    assert store.children() == ["cat.txt", "cat/", "cats/"]
    assert store.children("cat") == ["1", "2", "deep/"]
    assert len(store.children("cat", limit=2)) == 2
    assert store.children("dog") == []
    assert sorted(store.files("cat")) == ["cat/1", "cat/2", "cat/deep/3"]
    assert store.files("cat", recursive=False) == {n: store.stat(n) for n in ("cat/1", "cat/2")}
    assert sorted(listed(store, "cat")) == ["cat/1", "cat/2", "cat/deep/3"]
    with pytest.raises(NotFound):
        store.scan_parts("ca", 2)


def test_a_range_is_short_only_at_the_end(store):
    store.create("file", data := bytes(range(100)))
    spans = [(0, 100), (0, 1), (99, 1), (90, 50), (100, 5), (500, 5), (7, 0)]
    expected = [data[start : start + length] for start, length in spans]
    assert [store.range_reader("file")(*span) for span in spans] == expected
    for ahead in (0, 60, 1 << 20):
        assert list(store.read_ranges([("file", *span) for span in spans], ahead=ahead)) == expected


@pytest.mark.parametrize("size", [0, 100, 2 << 20, (8 << 20) + 4097])
def test_a_stream_ends_at_the_size_asked_for_or_at_the_end_of_the_file(store, size):
    store.create("file", data := random.Random(0).randbytes(size))
    for asked in (size // 2, size, size + 5000):
        assert b"".join(map(bytes, store.stream("file", asked))) == data[:asked]
    with pytest.raises(NotFound):
        list(store.stream("nothing", 1))


def excerpt(data, start, length, parts):
    crcs = crc32c(data[:start]), crc32c(data[: start + length])
    return Excerpt("file", start, length, *crcs, [at for at, _ in parts], [n for _, n in parts])


@pytest.mark.parametrize(("count", "size"), [(1, 50_000), (9, 50_000), (9, 30), (600, 13_000)])
@pytest.mark.parametrize("gap", [0, 17])
def test_the_parts_of_an_excerpt_are_exact_or_suspect(store, count, size, gap):
    parts = [(5 + gap + n * (size + gap), size) for n in range(count)]
    end = sum(parts[-1]) + gap
    parts += [(end, 0), (end, 1)]
    data = random.Random(0).randbytes(end + 9)
    asked, expected = excerpt(data, 5, end - 3, parts), [data[i : i + n] for i, n in parts]

    def read(stored):
        store.delete(["file"])
        store.create("file", stored)
        (found,) = store.read_excerpts([asked])
        return found

    found = read(data)
    assert found == (expected, None)
    assert {type(part) for part in found.contents} == {bytes}
    assert [hash(part) for part in found.contents] == [hash(part) for part in expected]
    for at in (5, parts[0][0] + 1, end - 1, end + 1):
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        assert read(flipped).suspect == flipped[5 : end + 2]
    for kept in (0, 20, end + 1):
        assert read(data[:kept]).suspect == data[5:kept]


@pytest.mark.parametrize("size", [2, 1 << 20], ids=["short", "long"])
def test_a_missing_range_fails_in_its_turn(store, size):
    store.create("file", data := random.Random(0).randbytes(size + 1))
    ranges = store.read_ranges([("file", 0, size), ("nothing", 0, size), ("file", 1, size)])
    assert next(ranges) == data[:size]
    with pytest.raises(NotFound):
        next(ranges)


def test_stretches_of_short_and_of_long_ranges_come_in_order(store):
    store.create("file", data := random.Random(0).randbytes(1 << 20))
    spans = list(enumerate(([100_000] * 25 + [600_000] * 5) * 2))
    read = store.read_ranges([("file", *span) for span in spans], ahead=4 << 20)
    assert list(read) == [data[start : start + length] for start, length in spans]


def test_an_open_file_behaves_like_one_in_memory(store):
    rng = random.Random(0)
    store.create("file", data := rng.randbytes(300_000))
    model = io.BytesIO(data)
    with store.open("file") as file:
        for _ in range(60):
            method, arguments = rng.choice(
                [
                    ("read", [rng.choice([0, 1, 5000, 100_000])]),
                    ("readline", []),
                    ("seek", [rng.randrange(310_000)]),
                    ("seek", [-rng.randrange(1000), io.SEEK_END]),
                ]
            )
            assert getattr(file, method)(*arguments) == getattr(model, method)(*arguments)
            assert file.tell() == model.tell()
        assert (file.seek(5), file.read()) == (5, data[5:])


def test_pyarrow_reads_a_row_group_from_an_open_file(store):
    pq.write_table(pa.table({"n": range(1000)}), sink := io.BytesIO(), row_group_size=100)
    store.create("table", sink.getvalue())
    with store.open("table") as file:
        rows = open_parquet(file).read_row_group(3, use_threads=False)
    assert rows["n"].to_pylist() == list(range(300, 400))


def test_a_writer_whose_block_raises_leaves_no_file(store):
    with pytest.raises(KeyboardInterrupt), store.writer("work/shard") as send:
        send(b"half")
        raise KeyboardInterrupt
    assert names(store) == []


def test_a_writer_never_overwrites(store):
    write(store, "shard", b"first")
    with pytest.raises(StorageError):
        write(store, "shard", b"second")
    assert store.read("shard") == b"first"


def test_several_callers_may_run_the_same_moves(store):
    pairs = [(f"work/{number}", f"index/{number}") for number in range(10)]
    for source, _ in pairs:
        write(store, source, source.encode())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(store.move, [pairs] * 3))
    assert {name: store.read(name).decode() for name in names(store)} == {t: s for s, t in pairs}


def test_a_move_overwrites_only_when_told_to(store):
    write(store, "new", b"new")
    write(store, "old", b"old")
    with pytest.raises(Conflict):
        store.move([("new", "old")])
    assert (store.read("new"), store.read("old")) == (b"new", b"old")
    store.move([("new", "old")], overwrite=True)
    assert (names(store), store.read("old")) == (["old"], b"new")
    with pytest.raises(NotFound):
        store.move([("gone", "also-gone")])


@pytest.mark.parametrize("checksums", [None, {"final": (5, crc32c(b"shard"))}])
def test_a_move_that_was_cut_between_copy_and_delete_is_finished(store, checksums):
    write(store, "work", b"shard")
    write(store, "final", b"shard")
    store.move([("work", "final")], checksums=checksums)
    assert (names(store), store.read("final")) == (["final"], b"shard")


@pytest.mark.parametrize(("source", "target"), [(b"shard", b"shart"), (b"other", b"other")])
def test_a_target_without_the_expected_checksum_never_costs_the_source(store, source, target):
    write(store, "work", source)
    write(store, "final", target)
    with pytest.raises(Conflict, match="root/final exists already"):
        store.move([("work", "final")], checksums={"final": (5, crc32c(b"shard"))})
    assert (store.read("work"), store.read("final")) == (source, target)


@pytest.mark.parametrize("step", range(4))
@pytest.mark.parametrize("overwrite", [False, True])
def test_moves_that_are_killed_at_any_step_can_be_run_again(store, step, overwrite):
    pairs = [("work/a", "a"), ("work/b", "b")]
    for source, _ in pairs:
        write(store, source, source.encode())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        Faults(patch, type(store), "killed", step, copying=True)
        store.move(pairs, overwrite=overwrite)
    assert len(names(store)) == 3 - step % 2
    store.move(pairs, overwrite=overwrite)
    assert {name: store.read(name) for name in names(store)} == {"a": b"work/a", "b": b"work/b"}


def test_a_kill_can_fall_inside_the_deletion_of_a_tree(store):
    for name in ("plan/a", "plan/b", "plan/deep/c"):
        write(store, name, b"x")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        Faults(patch, type(store), "killed", 0)
        store.delete_tree("plan")
    assert names(store) == ["plan/a", "plan/b"]
    store.delete_tree("plan")
    assert store.children() == []


def test_a_metered_view_counts_its_own_reads(store):
    store.create("file", data := bytes(range(100)))
    view = store.metered(traffic := Traffic())
    for size, read in [
        (100, lambda s: s.read("file")),
        (7, lambda s: s.range_reader("file")(93, 50)),
        (30, lambda s: list(s.read_ranges([("file", 0, 30)]))),
        (20, lambda s: list(s.read_excerpts([excerpt(data, 5, 20, [(6, 2)])]))),
        (100, lambda s: list(s.stream("file", 100))),
        (100, lambda s: list(s.fetch([("file", 100, 0)]))),
    ]:
        before = copy.copy(traffic)
        read(view)
        read(store)
        assert traffic == Traffic(before.bytes + size, before.requests + 1)
    with store.metered(traffic := Traffic()).open("file") as file:
        assert (file.read(10) + file.read(), traffic.bytes) == (data, 100)
    assert pickle.loads(pickle.dumps(view)).read("file") == data


def test_deleting_takes_only_what_is_named_and_can_be_repeated(store):
    for name in ("plan/a", "plan/deep/b", "plans/c", "d", "e"):
        write(store, name, b"x")
    for _ in range(2):
        store.delete_tree("plan")
        store.delete(["d", "never"])
    assert names(store) == ["e", "plans/c"]


def test_odd_names_are_listed_and_fetched(store):
    for name in ODD_NAMES:
        write(store, name, name.encode())
    rows = listed(store)
    fetched = store.fetch((name, row["size"], row["version"]) for name, row in rows.items())
    assert sorted(fetched) == sorted(name.encode() for name in ODD_NAMES)
    assert "back\\x5cxe9.jpg" in rows


def test_parts_can_be_pickled_and_give_the_listing_schema(store):
    write(store, "a/b", b"abc")
    copy, parts = pickle.loads(pickle.dumps((store, store.scan_parts("", 3))))
    table = pa.Table.from_batches([batch for part in parts for batch in copy.scan(part)])
    assert table.schema == listing.SCHEMA
    version = store.stat("a/b").version
    assert table.to_pylist() == [{"name": "a/b", "size": 3, "version": version, "problem": None}]


def test_fetch_tells_deleted_from_changed(store):
    write(store, "file", b"abc")
    version = store.stat("file").version
    good, any_version, *bad = store.fetch(
        [
            ("file", 3, version),
            ("file", 3, 0),
            ("file", 3, version + 1),
            ("file", 2, 0),
            ("gone", 3, version),
        ]
    )
    assert good == any_version == b"abc"
    assert [why.reason for why in bad] == ["changed", "changed", "missing"]


def test_a_store_and_its_readers_work_on_both_sides_of_a_fork(store):
    store.create("file", data := bytes(range(200)))
    read = store.range_reader("file")

    def check():
        assert all(read(at, 1) == data[at : at + 1] for at in range(50))

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    check()
    child.join()
    assert child.exitcode == 0
