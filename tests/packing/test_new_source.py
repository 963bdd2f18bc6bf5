"""A kind of source that the planner and the writer have never heard of."""

import tarfile
from dataclasses import dataclass

import pyarrow as pa
import pytest

import shardkit
from shardkit.sources import detect
from shardkit.sources.base import Inventory
from tests.support import inline
from tests.support.sources import class_names, flip_bit, snapshot, write_tree


@dataclass
class TarSource:
    """The members of one tar, read in place. The owls are taken from whole files beside it."""

    root: str
    kind = "tar"

    def signature(self):
        return ""

    def parts(self, count):
        return ["a.tar"]

    def list_part(self, part):
        with tarfile.open(f"{self.root}/{part}") as tar:
            rows = [
                {"key": m.name, "label": m.name[:3], "size": m.size, "version": 0}
                | {"path": part, "offset": m.offset_data}
                | ({"path": None, "offset": None} if m.name.startswith("owl") else {})
                for m in tar
            ]
        table = pa.Table.from_pylist(rows)
        return table.set_column(0, "key", table["key"].cast(pa.large_string()))

    def inventory(self, listings, known_meta):
        return Inventory(pa.concat_tables(listings))


@pytest.fixture
def archive(source, monkeypatch):
    names = write_tree(source, class_names(12))
    with tarfile.open(source / "a.tar", "w") as tar:
        for name in names:
            tar.add(source / name, name)

    def recognise(sources, options, given):
        return TarSource(str(source)) if sources[0].endswith(".tar") else None

    monkeypatch.setattr(detect, "_KINDS", (recognise, *detect._KINDS))
    return source / "a.tar"


def test_ranges_and_whole_files_pack_as_the_folder_does(archive, source, dest, tmp_path):
    inline.pack(source, tmp_path / "folder", num_shards=2)
    for path in source.glob("[cd]*/*.jpg"):
        path.unlink()
    inline.pack(archive, dest, num_shards=2)
    expected = snapshot(tmp_path / "folder", "train-*")
    assert snapshot(dest, "train-*") == expected
    assert inline.pack(archive, dest).status == "up_to_date"
    flip_bit(dest / "train-00001.tfrecord", 700)
    shardkit.repair(dest)
    assert snapshot(dest, "train-*") == expected


def test_a_file_that_ends_before_a_range_stops_the_pack(archive, dest):
    run = inline.planned(archive, dest)
    archive.write_bytes(archive.read_bytes()[:2000])
    with pytest.raises(shardkit.DamagedDataset, match=r"a\.tar is damaged at byte"):
        inline.finished(run)
