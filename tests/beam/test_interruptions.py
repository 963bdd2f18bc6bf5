"""A pack that stops on one engine goes on, on either."""

import signal
import subprocess
import sys
import threading

import psutil
import pytest

import shardkit
from shardkit.stages.begin import begin
from shardkit.stages.job import Job
from shardkit.stages.plan import listing_parts, plan
from shardkit.stages.write import write_shard, write_tasks
from tests.beam.alike import OPTIONS, assert_alike, files_in

pytestmark = pytest.mark.slow


# Python itself, where Ctrl-C is an exception in the caller and the program may go on.
SCRIPT = """
import sys, psutil, shardkit
try:
    shardkit.pack(*sys.argv[1:], runner="direct", workers=1, num_shards="train=6,val=2", seed=3)
except KeyboardInterrupt:
    print("Stopped.", "children:", len(psutil.Process().children()), file=sys.stderr)
"""


def test_beam_goes_on_from_the_local_engines_work_without_listing_or_rewriting(
    photos, dest, reference, capfd
):
    run = begin(Job.of(photos, dest, OPTIONS))
    run = plan(run, map(run.source.list_part, listing_parts(run, 1)))
    receipt = write_shard(write_tasks(run)[0])
    written = (dest / f"{receipt.stem}.tfrecord").stat().st_ino
    with pytest.raises(shardkit.ShardkitError, match=r"--seed was 3.*--restart"):
        shardkit.pack(photos, dest, runner="DirectRunner", workers=1, **OPTIONS | {"seed": 4})
    summary = shardkit.pack(photos, dest, runner="direct", workers=1, progress=True, **OPTIONS)
    assert_alike(summary, reference)
    assert (dest / "train-00000.tfrecord").stat().st_ino == written
    assert capfd.readouterr().err.startswith("Resuming: 1 of 8 shards are done.")


@pytest.mark.parametrize("program", ["command", "python"])
def test_after_ctrl_c_no_worker_lives_and_the_local_engine_finishes(
    program, gcs, photos, reference
):
    paths, stalled = [photos, "gs://bucket/out"], threading.Event()

    def third_shard(request):
        if found := "/receipts/000002" in (request.name or ""):
            stalled.set()
        return found

    gcs.inject("stall", third_shard)
    flags = ["--runner", "DirectRunner", "--workers=1", "--num-shards=train=6,val=2", "--seed=3"]
    arguments = {
        "command": ["-m", "shardkit", "pack", *paths, *flags],
        "python": ["-c", SCRIPT, *paths],
    }
    with subprocess.Popen([sys.executable, *arguments[program]], stderr=subprocess.PIPE) as process:
        try:
            assert stalled.wait(200)
            workers = psutil.Process(process.pid).children()
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
    assert workers  # and they have ended, since each held the pipe that has closed
    assert ("run the same command" if program == "command" else "children: 0") in said
    assert "Traceback" not in said
    assert "manifest.json" not in files_in(gcs, "out")
    assert_alike(shardkit.pack(*paths, workers=1, **OPTIONS), reference, files_in(gcs, "out"))
