"""Train with the Hugging Face Trainer. A rerun goes on from the last step.

torchrun --nproc-per-node 2 examples/train_transformers.py shards checkpoints
"""

import argparse
import glob
from typing import Any

import torch
import transformers

import shardkit


def collate(samples: list[tuple[torch.Tensor, int]]) -> dict[str, torch.Tensor]:
    images, labels = torch.utils.data.default_collate(samples)
    return {"pixel_values": images, "labels": labels}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        batches = self.train_dataset.dataloader(
            self.args.train_batch_size,
            image_size=32,
            crop="random",
            flip=True,
            mean=0.5,
            std=0.25,
            collate_fn=collate,
        )
        return self.accelerator.prepare(batches)

    def training_step(self, model: Any, inputs: dict[str, Any], *more: Any) -> torch.Tensor:
        rank, epoch = self.args.process_index, int(self.state.epoch)
        print(f"rank {rank} epoch {epoch} labels {inputs['labels'].tolist()}")
        if self.state.global_step + 1 == args.stop_after:
            self.control.should_training_stop = True
        return super().training_step(model, inputs, *more)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoints")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--stop-after", type=int, help="steps, to try out resuming")
    args = parser.parse_args()

    data = shardkit.open_dataset(args.dataset)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=len(data.classes)
    )
    settings = transformers.TrainingArguments(
        args.checkpoints,
        per_device_train_batch_size=args.batch_size,
        num_train_epochs=2,
        save_steps=1,  # a real job saves less often
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    model = transformers.ResNetForImageClassification(config)
    trainer = Trainer(model, settings, train_dataset=data["train"])
    trainer.train(resume_from_checkpoint=bool(glob.glob(f"{args.checkpoints}/checkpoint-*")))
    trainer.accelerator.end_training()
