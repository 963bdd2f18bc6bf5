"""Real trainings, each in processes of its own."""

from pathlib import Path

import pytest

from tests.support.processes import LOOPBACK, output, python

ROOT = Path(__file__).parents[2]
TWO_DEVICES = """
import runpy, sys, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
mirrored = tf.distribute.MirroredStrategy
tf.distribute.MirroredStrategy = lambda: mirrored(["CPU:0", "CPU:1"])
example, *paths = sys.argv[1:]
for epochs in ("1", "2"):
    sys.argv[1:] = [*paths, "--batch-size", "10", "--epochs", epochs]
    runpy.run_path(example, run_name="__main__")
"""


@pytest.mark.slow
def test_two_ddp_ranks_stop_and_resume_without_repeating_a_record(uneven, train, tmp_path):
    def run(name, *more):
        arguments = [ROOT / "examples/train_torch.py", uneven, tmp_path / "checkpoint.pt", *more]
        arguments += ["--batch-size", 5, "--init-method", f"file://{tmp_path}/{name}"]
        variables = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LOOPBACK}
        return output(*(python(*arguments, RANK=rank, **variables) for rank in "01"))

    stopped, resumed = run("first", "--stop-after", 3), run("second")
    assert [len(lines) for lines in (*stopped, *resumed)] == [3, 3, 17, 17]
    for rank in range(2):
        loaders = [train.loader(5, rank=rank, world_size=2, epoch=epoch) for epoch in range(2)]
        steps = [(loader.epoch, batch) for loader in loaders for batch in loader]
        expected = [f"rank {rank} epoch {e} labels {batch.labels.tolist()}" for e, batch in steps]
        assert stopped[rank] + resumed[rank] == expected


@pytest.mark.slow
def test_keras_trains_on_two_replicas_resumes_and_evaluates_exactly(uneven, tmp_path):
    example = ROOT / "examples/train_keras.py"
    (lines,) = output(python("-c", TWO_DEVICES, example, uneven, tmp_path / "model.keras"))
    assert [line for line in lines if line.startswith("Epoch")] == ["Epoch 2/2"]
    results = [line.split() for line in lines if line.startswith("accuracy")]
    assert [words[3] for words in results] == ["10", "20"]
    for words in results:  # a count of 103 records, not of 110 with the padding
        assert float(words[1]) * 103 == pytest.approx(round(float(words[1]) * 103), abs=1e-3)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_manual_links_to_every_example(example):
    assert any(f"examples/{example.name})" in page.read_text() for page in ROOT.glob("docs/*.md"))
