"""Train with DistributedDataParallel. Stop it at any time, and rerun it on any number of ranks.

torchrun --nproc-per-node 2 examples/train_torch.py shards checkpoint.pt
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import shardkit


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--stop-after", type=int, help="steps, to try out resuming")
    parser.add_argument("--init-method", default="env://")
    args = parser.parse_args()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world_size)
    train(args)
    dist.destroy_process_group()


def train(args: argparse.Namespace) -> None:
    data = shardkit.open_dataset(args.dataset)
    batches = data["train"].dataloader(
        args.batch_size, image_size=32, crop="random", flip=True, mean=0.5, std=0.25, num_workers=2
    )
    layers = nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.Flatten(), nn.Linear(392, len(data.classes))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        batches.load_state_dict(saved["data"])

    steps = 0
    for epoch in range(batches.epoch, 2):
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            print(f"rank {dist.get_rank()} epoch {epoch} labels {labels.tolist()}")
            if dist.get_rank() == 0:  # a real job saves every few minutes
                saved = {"model": model.state_dict(), "data": batches.state_dict()}
                torch.save(saved, args.checkpoint + ".new")
                os.replace(args.checkpoint + ".new", args.checkpoint)
            if (steps := steps + 1) == args.stop_after:
                return


if __name__ == "__main__":
    main()
