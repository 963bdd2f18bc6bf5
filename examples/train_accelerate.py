"""Train with accelerate. A rerun goes on from the last step.

accelerate launch --num_processes 2 examples/train_accelerate.py shards checkpoint
"""

import argparse
import os

import torch
from accelerate import Accelerator
from torch import nn

import shardkit


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--stop-after", type=int, help="steps, to try out resuming")
    args = parser.parse_args()

    accelerator = Accelerator()
    data = shardkit.open_dataset(args.dataset)
    pixels = {"image_size": 32, "mean": 0.5, "std": 0.25}
    batches = data["train"].dataloader(args.batch_size, crop="random", flip=True, **pixels)
    held_out = data.get("val", data["train"]).dataloader(args.batch_size, shuffle=False, **pixels)
    model = nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.Flatten(), nn.Linear(392, len(data.classes)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, batches, held_out = accelerator.prepare(model, optimizer, batches, held_out)
    if os.path.exists(args.checkpoint):
        accelerator.load_state(args.checkpoint)  # the loader's position too

    steps = 0
    for epoch in range(batches.epoch, 2):
        for images, labels in batches:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
            print(f"rank {accelerator.process_index} epoch {epoch} labels {labels.tolist()}")
            accelerator.save_state(args.checkpoint)  # a real job saves every few minutes
            if (steps := steps + 1) == args.stop_after:
                return accelerator.end_training()

    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in held_out]
    accelerator.print(f"{sum(map(sum, hits))} of {sum(map(len, hits))} right")
    return accelerator.end_training()


if __name__ == "__main__":
    main()
