"""Whether a pretrained model sees the same pixels through the loader as through its own transform.

    python -m benchmarks.predictions PHOTOS_FOLDER [--model resnet18.a1_in1k]

PHOTOS_FOLDER has a folder for each class. This needs timm, which downloads the model.
"""

from __future__ import annotations

import argparse
import io
import tempfile

import timm
import torch
from PIL import Image

import shardkit


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    args = parser.parse_args()
    model = timm.create_model(args.model, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    transform, side = timm.data.create_transform(**config), config["input_size"][-1]
    shared = {"image_size": side, "mean": config["mean"], "std": config["std"], "shuffle": False}
    ways = {
        "resize": {
            "resize": int(side / config["crop_pct"]),
            "interpolation": config["interpolation"],
        },
        "crop_area": {"crop_area": config["crop_pct"] ** 2},
    }
    with tempfile.TemporaryDirectory() as dest:
        shardkit.pack(args.photos, dest, split_name="train")
        split = shardkit.open_dataset(dest)["train"]
        theirs = torch.stack(
            [transform(Image.open(io.BytesIO(r.image)).convert("RGB")) for r in split]
        )
        expected = predicted(model, theirs)
        print("| Arguments | Mean error, of 255 | Predictions that differ |\n|---|--:|--:|")
        for name, options in ways.items():
            ours = torch.cat([images for images, _ in split.dataloader(32, **shared, **options)])
            error = ((ours - theirs).abs() * torch.tensor(config["std"]).view(3, 1, 1)).mean() * 255
            differing = (predicted(model, ours) != expected).sum()
            print(f"| `{name}` | {error:.4f} | {differing} of {len(split)} |", flush=True)


def predicted(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(some).argmax(1) for some in images.split(32)])


if __name__ == "__main__":
    main()
