"""Each example on two processes: stopped in mid-epoch, then resumed through a second epoch."""

import json
import re
import socket
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support.processes import LOOPBACK, output, python

EXAMPLES = Path(__file__).parents[2] / "examples"
STEP = re.compile(r"rank (\d) epoch (\d) labels (\[.*?\])")
JAX_ON_LOOPBACK = """
import functools, os, runpy, sys, jax
from jax._src.lib import _jax
address = "127.0.0.1:" + os.environ["MASTER_PORT"]
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, address, 2, int(os.environ["PROCESS"]),
    coordinator_bind_address=address, cluster_detection_method="deactivate",
)
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def launch(example, *arguments):
    """Run an example as its launcher would, but with every server on loopback."""
    command = EXAMPLES / f"train_{example}.py", *arguments
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": LOOPBACK}
    if example == "jax":
        listener.close()
        shared["JAX_PLATFORMS"] = "cpu"
        return output(*(python("-c", JAX_ON_LOOPBACK, *command, PROCESS=n, **shared) for n in "01"))
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "ACCELERATE_USE_CPU": "true"}
    try:
        if example == "lightning":  # starts the second process itself
            return output(python(*command, **shared))
        shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        return output(*(python(*command, RANK=n, LOCAL_RANK=n, **shared) for n in "01"))
    finally:
        del store


def steps_of(*runs):
    """Return each rank's (epoch, labels), in the order of training."""
    text = "\n".join(line for run in runs for process in run for line in process)
    found = STEP.findall(text)
    return [[(int(e), json.loads(labels)) for r, e, labels in found if r == n] for n in "01"]


def uninterrupted(train, example, rank):
    for epoch in range(2):
        place = {"rank": rank, "world_size": 2, "epoch": epoch}
        batches = train.loader(4, **place)
        if example == "stateful_dataloader":  # its order depends on the number of workers
            dataset = train.to_torch(4, **place)
            batches = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
        yield from ((epoch, batch.labels.tolist()) for batch in batches)


@pytest.mark.parametrize(
    ("example", "stop_after", "more"),
    [
        ("torch", 3, []),
        ("lightning", 7, []),
        ("lightning", 5, ["--strategy", "ddp_fork"]),  # on an epoch's last step
        ("accelerate", 7, []),
        ("transformers", 7, []),
        ("stateful_dataloader", 3, []),
        ("jax", 7, []),
    ],
)
def test_every_record_once_an_epoch_in_a_new_order_across_a_resume(
    numbered, train, tmp_path, example, stop_after, more
):
    arguments = numbered, tmp_path / "checkpoint", "--batch-size", 4, *more
    stopped = launch(example, *arguments, "--stop-after", stop_after)
    assert [len(steps) for steps in steps_of(stopped)] == [stop_after] * 2
    ranks = steps_of(stopped, launch(example, *arguments))
    epochs = [
        [label for steps in ranks for e, labels in steps if e == epoch for label in labels]
        for epoch in range(2)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(40))
    assert epochs[0] != epochs[1]
    assert ranks == [list(uninterrupted(train, example, rank)) for rank in range(2)]


def test_accelerate_gathers_every_held_out_record_once(numbered, tmp_path):
    # 40 records leave 4 for the last step, so that the second rank has only padding.
    first, _ = launch("accelerate", numbered, tmp_path / "checkpoint", "--batch-size", 9)
    assert first[-1].endswith(" of 40 right")
