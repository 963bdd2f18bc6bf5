"""Decoding batches on a GPU through torchvision's nvJPEG, so that only JPEG bytes cross to it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from shardkit.errors import UsageError, import_extra
from shardkit.loading.options import log, one_of
from shardkit.loading.pixels import Target, decode_whole
from shardkit.storage.threads import map_ahead

if TYPE_CHECKING:
    from shardkit.loading.decoding import Job

torch = import_extra("torch", "torch")

Decode = Callable[[list[Any]], list[Any]]
"""Takes JPEGs as uint8 tensors, and gives (RGB, height, width) tensors or raises RuntimeError."""


def check_device(name: str, target: Target) -> None:
    one_of("On a GPU, interpolation", target.interpolation, ("bilinear", "bicubic"))
    if (
        not torch.cuda.is_available()
        or (torch.device(name).index or 0) >= torch.cuda.device_count()
    ):
        raise UsageError(f'torch finds no GPU {name}. Pass device="cpu" to decode in threads.')
    import_extra("torchvision.io", "cuda")


def decode_on_gpu(jobs: Iterable[Job], name: str) -> Generator[Job]:
    """Yield each job with its pixels on the GPU, decoding the next while the trainer works."""
    io = import_extra("torchvision.io", "cuda")
    # A new thread starts on GPU 0, so "cuda" is settled here, in the trainer's.
    index = torch.device(name).index
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    decode = partial(io.decode_jpeg, mode=io.ImageReadMode.RGB, device=device)
    stream = torch.cuda.Stream(device)

    def work(job: Job) -> Job:
        start = perf_counter()
        with torch.cuda.device(device), torch.cuda.stream(stream):
            job.pixels = decode_tensors(job, decode, device)
        # nvJPEG writes on a stream of its own, so wait before the buffers are reused.
        stream.synchronize()
        job.seconds.append((perf_counter() - start, 0))
        return job

    with closing(map_ahead(work, jobs, threads=1, budget=3)) as decoded:
        for job in decoded:
            job.pixels.record_stream(torch.cuda.current_stream(device))
            yield job


def decode_tensors(job: Job, decode: Decode, device: Any) -> Any:
    """Return the job's crops as one tensor on `device`, in the form of its target."""
    assert job.decoder.crop is not None
    target = job.decoder.crop.target
    crops = torch.zeros((len(job.rows), 3, target.height, target.width), device=device)
    for row, image in _images(job, decode, device).items():
        crops[row] = _fitted(image, job.boxes[row].tolist(), target)
    mirrored = torch.tensor(job.mirrored, device=device).view(-1, 1, 1, 1)
    crops = torch.where(mirrored, crops.flip(3), crops).round_().clamp_(0, 255)
    if target.dtype != "uint8":
        mean, std = torch.tensor([target.mean, target.std], device=device).view(2, 3, 1, 1)
        crops = (crops / 255 - mean) / std
    crops = crops.to(getattr(torch, target.dtype))
    return crops if target.channels_first else crops.permute(0, 2, 3, 1).contiguous()


def _images(job: Job, decode: Decode, device: Any) -> dict[int, Any]:
    rows = [row for row in range(len(job.rows)) if row not in job.damage]
    jpegs = [job.rows.images[row] for row in rows]
    if not rows:
        return {}
    joined = torch.frombuffer(bytearray().join(jpegs), dtype=torch.uint8)
    encoded = list(joined.split([len(jpeg) for jpeg in jpegs]))
    with suppress(RuntimeError):  # one image that nvJPEG lacks support for fails the whole call
        return dict(zip(rows, decode(encoded), strict=True))
    images = {}
    for row, jpeg, tensor in zip(rows, jpegs, encoded, strict=True):
        try:
            images[row] = decode([tensor])[0]
        except RuntimeError as error:
            key = job.rows.keys[row]
            log.warning("Decoding %r on the CPU, since nvJPEG refused it: %s", key, error)
            try:
                pixels = np.array(decode_whole(jpeg))
                images[row] = torch.tensor(pixels, device=device).permute(2, 0, 1)
            except ValueError as why:
                job.fail(row, str(why))
    return images


def _fitted(image: Any, box: list[float], target: Target) -> Any:
    left, top, right, bottom = box

    def resized(part: Any, height: float, width: float) -> Any:
        size, mode = (round(height), round(width)), target.interpolation
        return torch.nn.functional.interpolate(part[None].float(), size, mode=mode, antialias=True)[
            0
        ]

    if not target.exact:
        part = image[:, round(top) : round(bottom), round(left) : round(right)]
        return resized(part, target.height, target.width)
    # This box has whole pixels only in the resized image.
    down, across = target.height / (bottom - top), target.width / (right - left)
    whole = resized(image, image.shape[1] * down, image.shape[2] * across)
    return whole[:, round(top * down) :, round(left * across) :][:, : target.height, : target.width]
