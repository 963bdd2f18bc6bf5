"""Train a small detector on a COCO dataset. Each cell of a grid finds the box centred in it.

python examples/train_boxes.py shards
"""

import argparse
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import nn

import shardkit

SIDE, CELLS = 64, 8


def with_boxes(
    classes: dict[str, int], image: Image.Image, record: shardkit.Record
) -> tuple[np.ndarray, list[list[float]]]:
    """Return a crop, and a row for each box: class, centre and size, as shares of the crop."""
    left, top, right, bottom = image.info["crop_box"]
    x, y, width, height = np.reshape(record.meta["boxes"], (-1, 4)).T
    across = np.clip((np.array([x, x + width]) - left) / (right - left), 0, 1)
    down = np.clip((np.array([y, y + height]) - top) / (bottom - top), 0, 1)
    if image.info["flipped"]:
        across = 1 - across
    labels = [classes[name] for name in record.meta["categories"]]
    rows = np.c_[labels, across.mean(0), down.mean(0), np.ptp(across, 0), np.ptp(down, 0)]
    wanted = (rows[:, 3:] > 0.02).all(axis=1) & (np.array(record.meta["iscrowd"]) == 0)
    # A list stays one item of the batch, however many boxes it has.
    return np.float32(image).transpose(2, 0, 1) / 255, rows[wanted].tolist()


def loss_of(grid: torch.Tensor, boxes: list[list[list[float]]]) -> torch.Tensor:
    """`grid` has, for each cell, four numbers of a box and then a score for each class."""
    rows = torch.tensor([[n, *box] for n, its in enumerate(boxes) for box in its]).reshape(-1, 6)
    image, label, places = rows[:, 0].long(), rows[:, 1].long(), rows[:, 2:]
    column, row = (places[:, :2] * CELLS).long().T
    present = torch.zeros_like(grid[:, 4:])
    present[image, label, row, column] = 1
    finding = nn.functional.binary_cross_entropy_with_logits(grid[:, 4:], present, reduction="sum")
    targets = torch.cat([places[:, :2] * CELLS % 1, places[:, 2:]], dim=1)
    placing = (grid[image, :4, row, column].sigmoid() - targets).abs().sum()
    return (finding + placing) / len(boxes)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    data = shardkit.open_dataset(args.dataset)
    batches = data["train"].dataloader(
        args.batch_size,
        image_size=SIDE,
        crop="random",
        crop_area=0.5,
        flip=True,
        sample_transform=partial(with_boxes, {name: n for n, name in enumerate(data.classes)}),
        num_workers=args.workers,
    )
    layers = [(nn.Conv2d(a, b, 6, 2, 2), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 32))]
    model = nn.Sequential(*sum(layers, ()), nn.Conv2d(32, 4 + len(data.classes), 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(args.epochs):
        total = 0.0
        for (images, boxes), _ in batches:
            optimizer.zero_grad()
            loss = loss_of(model(images), boxes)
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch} loss {total / len(batches):.3f}")


if __name__ == "__main__":
    main()
