"""Real processes: signals, kills, crashing decoders and racing runs."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import shardkit
from tests.support import inline
from tests.support.sources import class_names, jpeg, snapshot, write_tree

pytestmark = pytest.mark.slow


# Loaded by every process of a run. Bytes after an image's end say how its decoder misbehaves.
SABOTAGE = """
import os, signal, time
from shardkit import images
from shardkit.engines.local import decoders, engine

real = images.judge
engine.STALL_SECONDS = decoders.SECONDS_PER_IMAGE = float(os.environ.get("PATIENCE", 120))

def judge(data, rules):
    if data.endswith(b"CRASH"):
        os.kill(os.getpid(), signal.SIGSEGV)
    if data.endswith(b"HANG"):
        time.sleep(600)
    while data.endswith(b"WAIT") and not os.path.exists(os.environ["GATE"] + "/open"):
        open(f"{os.environ['GATE']}/{os.getpid()}", "w").close()
        time.sleep(0.02)
    return real(data, rules)

judge.__module__ = "shardkit.images"
images.judge = judge
engine.write_shard.__kwdefaults__["judge"] = judge
"""


class Runs:
    def __init__(self, root):
        self.source, self.dest, self.gate = root / "source", root / "dest", root / "gate"
        write_tree(self.gate, {"sitecustomize.py": SABOTAGE.encode()})
        write_tree(self.source, class_names(20))
        self.started, self.seen = [], set()

    def start(self, *flags, **environment):
        environment |= {"PYTHONPATH": str(self.gate), "GATE": str(self.gate)}
        command = ["-m", "shardkit", "pack", self.source, self.dest, "--num-shards=4", *flags]
        self.started.append(
            subprocess.Popen(
                [sys.executable, *command],
                env=os.environ | environment,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return self.started[-1]

    def waiting(self):
        """Return the next process that reaches the image which waits."""
        while not (new := {int(p.name) for p in self.gate.glob("[0-9]*")} - self.seen):
            assert self.started[-1].poll() is None, self.started[-1].stderr.read()
            time.sleep(0.02)
        self.seen.add(pid := new.pop())
        return pid

    def release(self):
        (self.gate / "open").touch()

    def assert_reference(self):
        inline.pack(self.source, self.gate / "reference", num_shards=4)
        assert snapshot(self.dest, "train-*") == snapshot(self.gate / "reference", "train-*")
        assert inline.skipped(self.dest) == {}
        assert inline.work_files(snapshot(self.dest)) == []


@pytest.fixture
def runs(tmp_path):
    runs = Runs(tmp_path)
    write_tree(runs.source, {"cat/slow.jpg": jpeg() + b"WAIT"})
    yield runs
    for process in runs.started:
        process.kill()
        process.wait()
        process.stderr.close()


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_parent_leaves_no_worker_and_the_rerun_finishes(runs, number):
    parent = runs.start()
    runs.waiting()
    workers = psutil.Process(parent.pid).children(recursive=True)
    parent.send_signal(number)
    _, errors = parent.communicate()  # returns only when the workers have closed stderr too
    while any(map(running, workers)):
        time.sleep(0.02)
    assert ("run the same command to go on" in errors) == (number != signal.SIGKILL)
    assert "Traceback" not in errors
    assert not list(runs.dest.glob("train-*"))
    shardkit.pack(runs.source, runs.dest, num_shards=4)
    runs.assert_reference()


def test_workers_killed_from_outside_cost_no_image(runs):
    parent = runs.start()
    for _ in range(3):  # the worker, then twice the process in which the image is tried alone
        os.kill(runs.waiting(), signal.SIGKILL)
    runs.release()
    assert parent.wait() == 0
    runs.assert_reference()


@pytest.mark.parametrize("fault", [b"CRASH", b"HANG"])
def test_an_image_that_brings_the_decoder_down_costs_only_itself(runs, fault):
    write_tree(runs.source, {"cat/slow.jpg": jpeg() + fault})
    assert runs.start(PATIENCE="2" if fault == b"HANG" else "120").wait() == 0
    assert inline.skipped(runs.dest) == {"cat/slow.jpg": "decoder_failure"}
    assert len(inline.contents(runs.dest)["train"]) == 20


def test_the_same_command_twice_at_once_cooperates(runs):
    both = [runs.start(), runs.start()]
    runs.waiting(), runs.waiting()
    runs.release()
    assert [process.wait() for process in both] == [0, 0]
    runs.assert_reference()


def test_of_two_different_commands_at_once_one_is_refused(runs):
    both = [runs.start(f"--seed={seed}") for seed in (0, 1)]
    while all(process.poll() is None for process in both):
        time.sleep(0.02)
    runs.release()
    statuses = [process.wait() for process in both]
    assert sorted(statuses) == [0, 1]
    assert "a different pack" in both[statuses.index(1)].stderr.read()
    assert shardkit.info(runs.dest)["commits"][0]["options"]["seed"] == statuses.index(0)
    assert shardkit.verify(runs.dest).ok


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_the_program_forks_workers_that_its_terminal_cannot_interrupt(runs):
    parent = psutil.Process(runs.start("--workers=2").pid)
    worker = psutil.Process(runs.waiting())
    assert worker.cmdline() == parent.cmdline()
    assert os.getpgid(worker.pid) == worker.pid
    worker.terminate()  # and it has not kept the parent's handler, which would say "Stopped"
    runs.release()
    assert "Stopped" not in runs.started[0].communicate()[1]
    runs.assert_reference()


def test_the_library_never_forks_its_caller(runs, monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert shardkit.pack(runs.source, runs.dest, workers=2).packed == 21
