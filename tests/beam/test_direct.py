"""`--runner DirectRunner`, and how each runner's launch treats flags and mistakes."""

import json
import shutil
import socket
from dataclasses import asdict

import grpc
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from click.testing import CliRunner

import shardkit
from shardkit.cli.app import app
from shardkit.engines.beam import flags, transforms
from shardkit.sources import base
from tests.beam.alike import OPTIONS, assert_alike, comparable, temporary
from tests.support import inline
from tests.support.sources import class_names, flip_bit, snapshot, write_tree

TWICE = ["--direct_runner_bundle_repeat=1"]


def direct(source, dest, beam_args=(), **options):
    return shardkit.pack(source, dest, runner="DirectRunner", beam_args=beam_args, **options)


def test_it_gives_the_local_engines_dataset_and_opens_no_port(
    photos, dest, reference, monkeypatch, capfd
):
    monkeypatch.setattr(grpc, "server", None)
    monkeypatch.setattr(socket.socket, "bind", None)
    assert_alike(direct(photos, dest, workers=2, progress=True, **OPTIONS), reference)
    assert capfd.readouterr().err.splitlines() == ["Listing", "Planning", "Packing: 61 images"]


def test_bundles_may_run_twice_when_packing_checking_and_appending(photos, source, dest, reference):
    shutil.copytree(photos, source)
    assert_alike(direct(source, dest, TWICE, workers=1, restart=True, **OPTIONS), reference)
    before = snapshot(dest)
    assert direct(source, dest, TWICE, workers=1).status == "up_to_date"
    assert snapshot(dest) == before
    # The broken image is tried again and its plan dropped, which a second commit must not mind.
    assert direct(source, dest, TWICE, workers=1, append=True).status == "up_to_date"
    write_tree(source, ["train/yak/new.jpg"])
    appended = direct(source, dest, TWICE, workers=1, append=True)
    assert (appended.version, appended.packed, appended.classes[-1]) == (2, 1, "yak")
    assert temporary(snapshot(dest)) == []


def test_a_source_in_parts_gives_the_local_bytes_though_bundles_run_twice(
    photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(base, "PART_IMAGES", 25)
    monkeypatch.setattr(transforms, "host_of", lambda job: None)  # workers lack that setting
    local = inline.pack(photos, tmp_path / "local", **OPTIONS)
    assert_alike(direct(photos, tmp_path / "beam", TWICE, workers=1, **OPTIONS), local)
    assert snapshot(tmp_path / "beam", "keys/*") == snapshot(tmp_path / "local", "keys/*")
    assert len(snapshot(tmp_path / "beam", "keys/*")) == 3


def test_verify_names_the_same_damage_on_a_runner(reference, dest, tmp_path):
    shutil.copytree(reference.dest, dest)
    assert shardkit.verify(dest, runner="DirectRunner", beam_args=TWICE).ok
    flip_bit(dest / "train-00004.tfrecord", 100)
    flip_bit(dest / "keys/00001.parquet", 100)
    (dest / "index/val-00000.idx").unlink()
    before, flags = snapshot(dest), ["--runner", "DirectRunner", "--temp_location", tmp_path / "t"]
    ran = CliRunner().invoke(app, ["verify", str(dest), "--json", *map(str, flags)])
    here = sorted(map(asdict, shardkit.verify(dest).problems), key=lambda found: found["file"])
    assert (ran.exit_code, json.loads(ran.stdout)["problems"], len(here)) == (1, here, 3)
    assert (snapshot(dest), snapshot(tmp_path / "t")) == (before, {})
    with pytest.raises(shardkit.UsageError, match="needs --runner"):
        shardkit.verify(dest, beam_args=TWICE)


def test_lists_and_datasets_are_sources_too(photos, tmp_path, reference):
    rows = [f"{name},{name.split('/')[1]},0.5" for name in class_names(48, prefix="train/")]
    (listed := tmp_path / "list.csv").write_text("\n".join(["path,label,weight", *rows]))
    for name, source, options in [
        ("list", listed, {"image_root": photos}),
        ("repacked", reference.dest, {"resize": 8}),
    ]:
        options |= {"num_shards": 2, "workers": 1}
        local = shardkit.pack(source, tmp_path / f"local-{name}", **options)
        assert_alike(direct(source, tmp_path / name, **options), local)


@pytest.mark.parametrize(
    ("files", "options"),
    [
        pytest.param({"notes.txt": b"notes"}, {}, id="no images"),
        pytest.param(["a/b/1.jpg", "a/c/d/2.jpg"], {}, id="wrong usage, seen in planning"),
        pytest.param({f"a/{n}.jpg": b"bad" for n in range(30)}, {"max_skipped": 0}, id="writing"),
        pytest.param({"a/1.jpg": b"bad"}, {}, id="nothing to commit"),
    ],
)
def test_a_refusal_is_the_local_engines(files, options, source, dest, caplog):
    write_tree(source, files)
    errors, left = [], []
    for engine in ({}, {"runner": "DirectRunner", "beam_args": TWICE}):
        with pytest.raises(shardkit.ShardkitError) as raised:
            shardkit.pack(source, dest, workers=1, **engine, **options)
        errors.append((type(raised.value), str(raised.value)))
        left.append(dest.exists() and len(snapshot(dest)))
        shutil.rmtree(dest, ignore_errors=True)
    assert errors[0] == errors[1]
    assert left[0] == left[1]
    assert caplog.text == ""


def test_a_storage_error_stays_one_and_the_job_can_go_on(gcs, photos, reference):
    gcs.inject("403", lambda request: "/receipts/000002" in (request.name or ""))
    with pytest.raises(shardkit.StorageError) as raised:
        direct(photos, "gs://bucket/out", workers=1, **OPTIONS)
    assert "while running" not in str(raised.value)
    summary = direct(photos, "gs://bucket/out", workers=1, **OPTIONS)
    assert comparable(summary) == comparable(reference)


@pytest.mark.parametrize(
    "name",
    [
        "DirectRunner",
        "direct",
        "DIRECTRUNNER",
        "SwitchingDirect",
        "TestDirectRunner",
        "InteractiveRunner",
        "apache_beam.runners.DirectRunner",
    ],
)
def test_no_name_of_the_direct_runner_starts_prism(name):
    assert type(flags.runner_named(name)) is FnApiRunner


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"runner": "DataflwRunner"}, "Did you mean DataflowRunner"),
        ({"runner": "os.getcwd"}, "There is no runner"),
        ({"beam_args": ["--shard_size", "1GB"]}, "Did you mean --shard-size"),
        ({"beam_args": ["--max_num_worker=9"]}, "Did you mean --max_num_workers"),
        ({"beam_args": ["--proj=p"]}, "option --proj. Did you mean --project"),
        ({"beam_args": ["--project", "p", "stray"]}, "'stray' is no value"),
        ({"beam_args": ["--num_workers=many"]}, "invalid int value"),
        ({"beam_args": ["--dry_run=true"]}, "Did you mean --dry-run"),
        ({"beam_args": ["--label", "parent"]}, "Did you mean --labels"),
        ({"beam_args": ["--streaming"]}, "batch job"),
        ({"beam_args": "--project p"}, "list of words"),
        ({"wait": False}, "only for DataflowRunner"),
    ],
)
def test_wrong_usage_is_refused_with_nothing_written(arguments, message, photos, dest):
    with pytest.raises(shardkit.UsageError, match=message):
        shardkit.pack(photos, dest, **{"runner": "DirectRunner", **arguments})
    assert not dest.exists()
