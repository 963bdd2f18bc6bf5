"""Train with JAX. Start it once on each host; a rerun goes on from the last step.

python examples/train_jax.py shards checkpoint.json
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import shardkit


@jax.jit
def step(weights: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
    def loss(weights: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(images.mean((1, 2)) @ weights)
        return -jnp.mean(scores * jax.nn.one_hot(labels, weights.shape[1]))

    return weights - 0.1 * jax.grad(loss)(weights)


def train(args: argparse.Namespace) -> None:
    data = shardkit.open_dataset(args.dataset)
    loader = data["train"].loader(args.batch_size, image_size=32, crop="random", mean=0.5, std=0.25)
    by_row = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    weights, steps = np.zeros((3, len(data.classes)), np.float32), 0
    if args.checkpoint.exists():
        saved = json.loads(args.checkpoint.read_text())
        weights = np.array(saved["weights"], np.float32)
        loader.load_state_dict(saved["data"])

    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            arrays = batch.images, batch.labels
            weights = step(
                weights, *(jax.make_array_from_process_local_data(by_row, a) for a in arrays)
            )
            print(f"rank {loader.rank} epoch {epoch} labels {batch.labels.tolist()}")
            saved = {"weights": np.asarray(weights).tolist(), "data": loader.state_dict()}
            if loader.rank == 0:  # a real job saves every few minutes
                args.checkpoint.write_text(json.dumps(saved))
            if (steps := steps + 1) == args.stop_after:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--stop-after", type=int, help="steps, to try out resuming")
    jax.distributed.initialize()
    train(parser.parse_args())
