"""Planning in parts on a Dask cluster on loopback, which loses a worker on the way."""

import pytest
from distributed import LocalCluster, get_client

import shardkit
from shardkit.sources import base
from tests.beam.alike import OPTIONS, assert_alike
from tests.support import inline
from tests.support.sources import class_names, snapshot, write_tree

pytestmark = pytest.mark.slow


PART_IMAGES = 40

# Runs in each worker as it starts. The first to get the second task of one round kills itself.
ON_WORKERS = """
import os, pathlib, signal
from shardkit.engines.beam import steps
from shardkit.sources import base

base.PART_IMAGES = {images}
notes = pathlib.Path({notes!r})

def noted(task, plan_task=steps.plan_task):
    name = task.work.func.__name__
    if (name, task.number) == ({fatal!r}, 1) and not (notes / "killed").exists():
        (notes / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    (notes / f"task.{{os.getpid()}}").touch()
    return plan_task(task)

steps.plan_task = noted
"""


@pytest.mark.parametrize("fatal", ["_scatter", "_sift", "_deal"])
def test_a_worker_that_is_killed_while_it_plans_changes_no_shard(
    fatal, source, dest, tmp_path, monkeypatch
):
    write_tree(source, class_names(200, prefix="train/") + class_names(30, prefix="val/"))
    write_tree(source, {"train/cat/broken.jpg": b"not an image"})
    monkeypatch.setattr(base, "PART_IMAGES", PART_IMAGES)
    local = inline.pack(source, tmp_path / "local", **OPTIONS)
    (notes := tmp_path / "notes").mkdir()
    with LocalCluster(
        n_workers=3,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        preload=[ON_WORKERS.format(images=PART_IMAGES, notes=str(notes), fatal=fatal)],
    ) as cluster:
        on_dask = {
            "runner": "DaskRunner",
            "beam_args": [f"--dask_client_address={cluster.scheduler_address}"],
        }
        summary = shardkit.pack(source, dest, **on_dask, **OPTIONS)
        get_client().close()
        assert shardkit.verify(dest, **on_dask).ok
        get_client().close()
    assert (notes / "killed").exists() and len(list(notes.glob("task.*"))) > 1
    assert_alike(summary, local)
    assert snapshot(dest, "keys/*") == snapshot(tmp_path / "local", "keys/*")
