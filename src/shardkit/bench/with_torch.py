"""PyTorch: ImageFolder in a DataLoader with persistent workers, against `split.dataloader`.

ImageFolder gets the fastest decoding that torchvision offers: `decode_image` and the v2 transforms
on uint8 tensors. Without torchvision, Pillow does the same steps, and the results say so.
"""

from __future__ import annotations

import os
import time
from contextlib import closing
from typing import Any

import torch

from shardkit.bench.cases import Case, Side
from shardkit.bench.raw_files import File
from shardkit.bench.sample import Part, Sample
from shardkit.bench.trials import Delivery, Reader, Stream, task_size
from shardkit.bench.with_python import crop_with_pillow, training_crop
from shardkit.storage import available_cores

try:
    from torchvision.io import ImageReadMode, decode_image
    from torchvision.transforms import v2
except (ImportError, RuntimeError):  # the latter if it was built for another torch
    v2 = None

_MOST_WORKERS = 64

Task = tuple[bool, range, list[File]]  # whether to decode, and files with their places


class _ImageFolder:
    """Does for each file what ImageFolder does, but lists no folder and can read a bucket.

    Its keys are whole batches of files, so that one set of workers serves every trial.
    """

    def __init__(self, sample: Sample, image_size: int) -> None:
        self._sample, self._crop = sample, training_crop(image_size)
        if v2:
            steps = [v2.RandomResizedCrop(image_size), v2.RandomHorizontalFlip()]
            self._transform = v2.Compose(steps)

    def __getitem__(self, task: Task | None) -> tuple[Delivery | None, int, float]:
        if task is None and (source := self._sample.target.source).remote:
            source.stat("-")  # to sign in before any trial
        return task and self._batch(*task), os.getpid(), time.process_time()

    def _batch(self, decode: bool, places: range, files: list[File]) -> Delivery:
        images = self._sample.raw_files.read(files)
        if not decode:
            return Delivery(images)
        decoded = list(map(self._decoded, images, places))
        return Delivery(torch.utils.data.default_collate(decoded), places)

    def _decoded(self, data: bytes, place: int) -> Any:
        if v2:
            try:
                encoded = torch.frombuffer(bytearray(data), dtype=torch.uint8)
                image = decode_image(encoded, ImageReadMode.RGB)
                if image.ndim == 3 and image.dtype == torch.uint8:
                    return self._transform(image)
            except (RuntimeError, ValueError):  # a format that only Pillow has
                pass
        return torch.tensor(crop_with_pillow(data, self._crop, place)).permute(2, 0, 1)


class TorchReader(Reader):
    name = "torch"
    version = str(torch.__version__)

    def __init__(self, sample: Sample, image_size: int) -> None:
        super().__init__(sample, image_size)
        self._dataset = _ImageFolder(sample, image_size)
        self._tasks: list[Task | None] = []
        self._loaders: dict[int, Any] = {}
        self._cpu: dict[int, float] = {}

    def title(self, case: Case, side: Side) -> str:
        if side == "shards":
            return "split.dataloader"
        if not case.decode:
            return "DataLoader"
        return "ImageFolder" if v2 else "Pillow in a DataLoader"

    def raw_levels(self, case: Case) -> list[int]:
        cores = available_cores()
        levels = [4 * cores, 32] if self.sample.remote("raw") else [cores, 4 * cores]
        return sorted({min(level, _MOST_WORKERS) for level in levels})

    def prepare(self, case: Case, side: Side, part: Part, concurrency: int) -> Stream:
        if side == "shards":
            loader = part.split().dataloader(**self.loader_options(case), as_dict=True)
            return _from_dataloader(loader)
        if concurrency not in self._loaders:
            self._start_workers(concurrency)
        files, step = part.files(), task_size(len(part), concurrency)
        self._tasks[:] = [
            (case.decode, range(len(files))[first : first + step], files[first : first + step])
            for first in range(0, len(files), step)
        ]
        return self._epoch(concurrency)

    def worker_cpu(self) -> float:
        return sum(self._cpu.values())

    def _start_workers(self, workers: int) -> None:
        self._loaders[workers] = torch.utils.data.DataLoader(
            self._dataset,
            sampler=self._tasks,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        self._tasks[:] = [None] * workers  # dealt in turn, so each worker reports once
        for _ in self._epoch(workers):
            pass

    def _epoch(self, workers: int) -> Stream:
        for delivery, pid, cpu in self._loaders[workers]:
            self._cpu[pid] = cpu
            yield delivery


def _from_dataloader(loader: Any) -> Stream:
    with closing(iter(loader)) as batches:
        for batch in batches:
            real = int(batch["valid"].sum())
            yield Delivery(batch["images"][:real], batch["keys"][:real])


def _unchanged(result: Any) -> Any:
    return result
