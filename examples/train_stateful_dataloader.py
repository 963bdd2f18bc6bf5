"""Train where the trainer insists on torchdata's StatefulDataLoader. Each rank saves its own state.

torchrun --nproc-per-node 2 examples/train_stateful_dataloader.py shards checkpoint
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkit


def train(args: argparse.Namespace) -> None:
    data = shardkit.open_dataset(args.dataset)
    dataset = data["train"].to_torch(args.batch_size, image_size=32, crop="random", std=1)
    batches = StatefulDataLoader(dataset, batch_size=None, num_workers=2)
    layers = nn.Conv2d(3, 8, 5, 4), nn.Flatten(), nn.Linear(392, len(data.classes))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpoint, first, steps = f"{args.checkpoint}.{dist.get_rank()}", 0, 0
    if os.path.exists(checkpoint):
        first, weights, position = torch.load(checkpoint)
        model.load_state_dict(weights)
        batches.load_state_dict(position)

    for epoch in range(first, 2):
        dataset.set_epoch(epoch)
        for batch in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch.images), batch.labels).backward()
            optimizer.step()
            print(f"rank {dist.get_rank()} epoch {epoch} labels {batch.labels.tolist()}")
            torch.save((epoch, model.state_dict(), batches.state_dict()), checkpoint)
            if (steps := steps + 1) == args.stop_after:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--stop-after", type=int, help="steps, to try out resuming")
    dist.init_process_group("gloo")
    train(parser.parse_args())
    dist.destroy_process_group()
