"""The manual's tf.distribute recipe, in a new process: devices are fixed once TensorFlow runs."""

import re
from pathlib import Path
from types import SimpleNamespace

import tensorflow as tf

import shardkit

MANUAL = Path(__file__).parents[2] / "docs/tensorflow.md"


def evaluated_keys(path, global_batch):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    split = shardkit.open_dataset(path)["train"]

    def padded(*args, **options):
        return split.to_tf_dataset(*args, **options, remainder="pad", as_dict=True)

    names = {"strategy": strategy, "train": SimpleNamespace(to_tf_dataset=padded)}
    (recipe,) = re.findall(r"```text\n(def pipeline.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(recipe.replace("1024", str(global_batch)), names)
    return [
        key.decode()
        for step in names["batches"]
        for batch in strategy.experimental_local_results(step)
        for key in batch["keys"][batch["valid"]].numpy()
    ]
