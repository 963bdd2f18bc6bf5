"""torchvision's ImageFolder at its fastest: `decode_jpeg` and uint8 tensors, a worker a core."""

from __future__ import annotations

import math
import os
import random
from functools import partial

import psutil
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms.v2 import functional

from benchmarks.peers.crop_common import BATCH, SIDE, Maths, box, timed

_MATHS = Maths(math.exp, math.sqrt, math.floor, min)


def crops(job: str, seconds: float, source: str) -> dict[str, float]:
    folder = ImageFolder(source, partial(_crop, job), loader=_decode)
    batches = DataLoader(
        folder,
        BATCH,
        sampler=RandomSampler(folder, num_samples=10**9),
        num_workers=len(os.sched_getaffinity(0)),
    )
    return timed((images for images, _ in batches), seconds, _cpu_seconds)


def _decode(path: str) -> torch.Tensor:
    return decode_jpeg(read_file(path), ImageReadMode.RGB)


def _crop(job: str, image: torch.Tensor) -> torch.Tensor:
    _, height, width = image.shape
    window = box(job, _MATHS, width, height, [random.random() for _ in range(4)])
    image = functional.resized_crop(image, *window, [SIDE, SIDE], antialias=True)
    mirrored = job == "training" and random.random() < 0.5
    return functional.horizontal_flip(image) if mirrored else image


def _cpu_seconds() -> float:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)
