"""A lost or damaged manifest.json comes back whole and current, or the user is told why not."""

import shutil

import pytest

import shardkit
from shardkit.commit.protocol import CommitProtocol
from shardkit.storage import Access, open_store
from tests.support.inline import contents, pack, work_files
from tests.support.sources import class_names, flip_bit, snapshot, write_tree

MANIFEST, COPY = "manifest.json", ".shardkit/manifest-copy.json"


@pytest.fixture
def first(source, dest):
    write_tree(source, class_names(4))
    pack(source, dest)


@pytest.fixture(params=["lost", "damaged"])
def ruin(request):
    return lambda path: path.unlink() if request.param == "lost" else flip_bit(path, 60)


def append(source, dest, name="elk/new.jpg"):
    write_tree(source, [name])
    return pack(source, dest, append=True)


def append_as_release_1_0(source, dest):
    """It writes the same files, except for the copy."""
    copy = (dest / COPY).read_bytes()
    append(source, dest)
    (dest / COPY).write_bytes(copy)


def advice(source, dest):
    """Return what the commands other than repair say, which must be the same."""
    messages = set()
    for call in (
        shardkit.open_dataset,
        shardkit.verify,
        lambda dest: pack(source, dest),
        lambda dest: pack(source, dest, append=True, restart=True),
    ):
        with pytest.raises(shardkit.DamagedDataset) as raised:
            call(dest)
        messages.add(str(raised.value))
    (message,) = messages
    return message


def refusal(dest):
    before = snapshot(dest)
    with pytest.raises(shardkit.DamagedDataset) as raised:
        shardkit.repair(dest)
    assert snapshot(dest) == before
    return str(raised.value)


def test_every_command_points_to_repair_which_restores_it(first, source, dest, ruin):
    append(source, dest)
    before = snapshot(dest)
    ruin(dest / MANIFEST)
    (dest / "train-00001.tfrecord").unlink()
    assert f"`shardkit repair {dest}`" in advice(source, dest)
    result = shardkit.repair(dest)
    assert (result.ok, result.warnings) == (True, [])
    assert result.repaired == [MANIFEST, "train-00001.tfrecord"]
    assert snapshot(dest) == before


def test_it_is_restored_in_a_bucket(gcs, uploaded):
    sound = gcs.get("bucket", f"out/{MANIFEST}")
    gcs.put("bucket", f"out/{MANIFEST}", sound[:50])
    assert shardkit.repair(uploaded, anonymous=True).repaired == [MANIFEST]
    assert gcs.get("bucket", f"out/{MANIFEST}") == sound


@pytest.mark.parametrize("keep", ["claims", "nothing"])
def test_without_a_copy_no_command_points_to_another(first, source, dest, ruin, keep):
    (dest / COPY).unlink() if keep == "claims" else shutil.rmtree(dest / ".shardkit")
    ruin(dest / MANIFEST)
    message = advice(source, dest)
    assert "from a backup" in message and "`shardkit" not in message
    assert refusal(dest) == message


def test_a_damaged_copy_is_not_restored(first, dest):
    flip_bit(dest / COPY, 60)
    (dest / MANIFEST).unlink()
    assert "from a backup" in refusal(dest)


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: flip_bit(path, 60)])
def test_a_repair_gives_a_sound_dataset_its_copy(first, dest, harm):
    harm(dest / COPY)
    assert shardkit.repair(dest).ok
    assert (dest / COPY).read_bytes() == (dest / MANIFEST).read_bytes()


@pytest.mark.parametrize("also", [[], ["keys/00002.parquet"], [".shardkit/claims/00002-000.json"]])
def test_a_stale_copy_is_refused(first, source, dest, also):
    append_as_release_1_0(source, dest)
    for name in (MANIFEST, *also):
        (dest / name).unlink()
    assert "is of version 1" in refusal(dest)


def test_the_way_back_to_a_stale_copy_works_as_described(first, source, dest):
    append_as_release_1_0(source, dest)
    expected = contents(dest)
    (dest / MANIFEST).unlink()
    assert "train-00001.tfrecord" in refusal(dest)
    shutil.copy(dest / COPY, dest / MANIFEST)
    for path in [*dest.glob("**/train-00001.*"), dest / "keys/00002.parquet"]:
        path.unlink()
    assert shardkit.repair(dest).ok
    assert append(source, dest).packed == 1
    assert contents(dest) == expected


def test_a_later_commit_that_left_no_file_is_not_passed_over_in_silence(first, source, dest):
    append_as_release_1_0(source, dest)
    for path in [*dest.glob("**/train-00001.*"), dest / "keys/00002.parquet", dest / MANIFEST]:
        path.unlink()
    (warning,) = shardkit.repair(dest).warnings
    assert "commit 2" in warning


def test_an_emptied_folder_is_packed_anew_and_the_old_copy_is_not_believed(first, source, dest):
    old = (dest / COPY).read_bytes()
    for path in dest.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert pack(source, dest, seed=1).packed == 4
    assert (dest / COPY).read_bytes() == (dest / MANIFEST).read_bytes()
    (dest / COPY).write_bytes(old)  # as release 1.0 would have left it
    (dest / MANIFEST).unlink()
    assert "another dataset" in refusal(dest)


@pytest.mark.parametrize("commits", [1, 2])
def test_a_commit_killed_before_it_wrote_the_copy_is_restored_too(source, dest, commits):
    for number in range(commits):
        write_tree(source, [f"cat/{number}.jpg"])
        with pytest.MonkeyPatch.context() as patch:
            if number + 1 == commits:
                patch.setattr(
                    CommitProtocol, "update_manifest_copy", lambda _: pytest.fail("killed")
                )
            try:
                pack(source, dest, append=number > 0)
            except pytest.fail.Exception:
                break
    sound = (dest / MANIFEST).read_bytes()
    assert snapshot(dest).get(COPY) != sound
    flip_bit(dest / MANIFEST, 60)
    assert "shardkit repair" in advice(source, dest)
    assert shardkit.repair(dest).ok
    assert (dest / MANIFEST).read_bytes() == (dest / COPY).read_bytes() == sound
    assert pack(source, dest).status == "up_to_date"
    assert work_files(snapshot(dest)) == []


def test_an_old_backup_of_the_manifest_is_pointed_out_and_costs_no_commit(first, source, dest):
    backup = (dest / MANIFEST).read_bytes()
    append(source, dest)
    before = snapshot(dest)
    (dest / MANIFEST).write_bytes(backup)
    for check in (shardkit.verify, shardkit.repair):
        assert "version 2" in check(dest).warnings[0]
    (dest / MANIFEST).unlink()
    assert shardkit.repair(dest).ok
    assert snapshot(dest) == before


@pytest.mark.parametrize("name", [MANIFEST, COPY])
def test_a_damaged_format_number_is_not_taken_for_a_newer_format(first, dest, name):
    before = snapshot(dest)
    (dest / name).write_bytes(before[name].replace(b'"format_version":1', b'"format_version":9'))
    assert shardkit.repair(dest).ok
    assert snapshot(dest) == before


def test_the_advice_for_a_damaged_claim_spares_the_copy(first, dest):
    (dest / MANIFEST).unlink()
    (dest / ".shardkit/claims/00001-000.json").write_text("[")
    assert f"delete the folders in {dest}/.shardkit" in refusal(dest)
    for folder in dest.glob(".shardkit/*/"):
        shutil.rmtree(folder)
    assert shardkit.repair(dest).repaired == [MANIFEST]


@pytest.fixture(params=[{"seed": 1}, {"labels": "none"}])
def other(request, first, source, tmp_path):
    """Another dataset of the same images, with files of the same names."""
    pack(source, tmp_path / "other", **request.param)
    return tmp_path / "other"


def test_the_manifest_of_another_dataset_is_replaced_and_never_becomes_the_copy(other, dest):
    before = snapshot(dest)
    shutil.copy(other / MANIFEST, dest)
    CommitProtocol(open_store(dest, Access())).update_manifest_copy()
    assert shardkit.repair(dest).repaired == [MANIFEST]
    assert snapshot(dest) == before
    shutil.copy(other / MANIFEST, dest)
    (dest / COPY).unlink()
    assert "another dataset" in refusal(dest)


@pytest.mark.parametrize("old_work_folder", [True, False])
def test_a_dataset_copied_without_its_work_folder_is_believed(other, source, dest, old_work_folder):
    if not old_work_folder:
        shutil.rmtree(dest)
    shutil.copytree(other, dest, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".shardkit"))
    assert shardkit.verify(dest).ok
    assert shardkit.repair(dest).repaired == []
    assert snapshot(dest, "*") == snapshot(other, "*")
    assert append(source, dest).packed == 1
    assert (dest / COPY).read_bytes() == (dest / MANIFEST).read_bytes()


def test_nothing_is_packed_onto_an_old_backup_of_the_manifest(first, source, dest):
    backup = (dest / MANIFEST).read_bytes()
    append(source, dest)
    (dest / MANIFEST).write_bytes(backup)
    before = snapshot(dest)
    with pytest.raises(shardkit.DamagedDataset, match="has had version 2"):
        append(source, dest, "elk/newer.jpg")
    assert snapshot(dest) == before
    messages = [p.message for p in shardkit.verify(dest).problems if p.fault == "stray"]
    assert messages and all("later version" in m and "Move" not in m for m in messages)
    # The other way that the error names: give the later commit up.
    for path in [dest / COPY, *dest.glob("**/train-00001.*"), dest / "keys/00002.parquet"]:
        path.unlink()
    assert pack(source, dest, append=True).packed == 2


@pytest.mark.parametrize("work_folder", [True, False])
def test_a_pack_from_it_gives_the_same_advice(first, source, dest, tmp_path, work_folder):
    (dest / MANIFEST).unlink()
    if not work_folder:
        shutil.rmtree(dest / ".shardkit")
    with pytest.raises(shardkit.DamagedDataset) as raised:
        pack(dest, tmp_path / "new")
    assert str(raised.value) == advice(source, dest)
