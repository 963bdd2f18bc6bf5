"""A native thread that drops a Python object while the interpreter ends aborts the process."""

import gzip
import os
import subprocess
import sys

import pytest

from shardkit.sources.lists.files import Content
from tests.support.sources import class_names, write_tree

# Arrow keeps every thread that it starts, so a count shows whether it ever used one.
COUNTING = """
import os, threading, time
import numpy, pyarrow, pyarrow.acero, shardkit

def native():
    return len(os.listdir("/proc/self/task")) - threading.active_count()

before = native()
{}
for _ in range(100):  # a thread that was joined is listed a moment longer
    if native() <= before:
        break
    time.sleep(0.05)
assert native() <= before, "Arrow started a thread"
"""

WORK = """
shardkit.pack("photos", "shards", num_shards=2, split={"train": 0.8, "val": 0.2})
shardkit.pack("more", "shards", append=True)
train = shardkit.open_dataset("shards")["train"]
assert train.get(train[0].key) == next(iter(train))
assert len(list(train.loader(4))) > 0
assert shardkit.verify("shards").ok
shardkit.audit("shards")
os.remove(min(entry.path for entry in os.scandir("shards/keys")))
shardkit.repair("shards")
shardkit.pack("shards", "again")
shardkit.unpack("again", "files")
"""


def python(code, cwd):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_arrow_starts_no_thread_for_a_dataset(tmp_path):
    write_tree(tmp_path / "photos", class_names(60))
    write_tree(tmp_path / "more", [name.replace("/", "/more-") for name in class_names(6)])
    result = python(COUNTING.format(WORK), tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("saved", [bytes, gzip.compress])
def test_a_list_reaches_arrows_threads_in_arrows_own_memory(saved):
    data = saved(bytearray(b"path,label\na.jpg,cat\n"))
    holders = sys.getrefcount(data)
    stream = Content.of("list.csv", data, None).binary()
    assert sys.getrefcount(data) == holders
    assert stream.read() == b"path,label\na.jpg,cat\n"


def test_the_command_has_let_go_of_everything_before_the_program_ends(tmp_path):
    code = """
import sys, time
from shardkit.cli import app

class Slow:
    def __del__(self):
        time.sleep(0.3)
        freed.append(self)

def command(prog_name):
    held = Slow()
    raise app.ShardkitError("It failed.")

app.app, freed = command, []
try:
    app.main()
except SystemExit as end:
    print(end.code, len(freed))
"""
    assert python(code, tmp_path).stdout == "1 1\n"
