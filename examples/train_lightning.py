"""Train with Lightning on two processes. A rerun goes on from the last step.

python examples/train_lightning.py shards checkpoints
"""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardkit


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.Flatten(), nn.Linear(392, classes))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        print(f"rank {self.global_rank} epoch {self.current_epoch} labels {labels.tolist()}")
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoints")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--stop-after", type=int, default=-1, help="steps, to try out resuming")
    parser.add_argument("--strategy", default="ddp")
    args = parser.parse_args()

    data = shardkit.open_dataset(args.dataset)
    batches = data["train"].dataloader(
        args.batch_size, image_size=32, crop="random", flip=True, mean=0.5, std=0.25, num_workers=2
    )
    # The checkpoint holds the loader's position too. A real job saves less often.
    saver = ModelCheckpoint(
        args.checkpoints, "last", every_n_train_steps=1, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        devices=2,
        strategy=args.strategy,
        max_epochs=2,
        max_steps=args.stop_after,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    last = f"{args.checkpoints}/last.ckpt"
    trainer.fit(
        Classifier(len(data.classes)), batches, ckpt_path=last if os.path.exists(last) else None
    )
