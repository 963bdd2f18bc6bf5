"""The service's servers listen on every interface, so they get a network of their own."""

import subprocess
import sys

import pytest

from benchmarks.environments import loopback_only
from tests.support import inline
from tests.support.sources import jpeg, write_tree

pytestmark = pytest.mark.slow


TWO_WORKERS = """
import sys
import shardkit, tensorflow as tf

service = tf.data.experimental.service
dispatcher = service.DispatchServer()
address = dispatcher.target.split("://")[1]
workers = [service.WorkerServer(service.WorkerConfig(dispatcher_address=address)) for _ in "ab"]
batches = shardkit.open_dataset(sys.argv[1])["train"].to_tf_dataset(4)
served = batches.apply(service.distribute(service.ShardingPolicy.DYNAMIC, dispatcher.target))
list(served)
"""


def test_the_tf_data_service_fails_and_does_not_repeat_records_when_it_shards(tmp_path):
    if not loopback_only():
        pytest.skip("this system allows no network namespace")
    keys = [f"c{n % 2}/{n:02}.jpg" for n in range(40)]
    write_tree(tmp_path / "source", {key: jpeg(n, 16, 16) for n, key in enumerate(keys)})
    inline.pack(tmp_path / "source", tmp_path / "shards", num_shards=3)
    command = [*loopback_only(), sys.executable, "-c", TWO_WORKERS, tmp_path / "shards"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode and "expected to contain 10 elements" in run.stderr
