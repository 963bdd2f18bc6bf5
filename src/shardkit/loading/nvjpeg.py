"""Decoding batches on a GPU through torchvision's nvJPEG, so that only JPEG bytes cross to it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from shardkit.errors import UsageError, import_extra
from shardkit.loading.batch import Batch
from shardkit.loading.crops import Crop
from shardkit.loading.decoding import decode
from shardkit.loading.permutations import Numbers
from shardkit.loading.settings import log
from shardkit.storage.threads import map_ahead

torch = import_extra("torch", "torch")

Decoder = Callable[[list[Any]], list[Any]]
"""Takes JPEGs as uint8 tensors, and gives (RGB, height, width) tensors or raises RuntimeError."""


def check_device(name: str) -> None:
    if (
        not torch.cuda.is_available()
        or (torch.device(name).index or 0) >= torch.cuda.device_count()
    ):
        raise UsageError(f'torch finds no GPU {name}. Pass device="cpu" to decode in threads.')
    import_extra("torchvision.io", "cuda")


def decode_batches(
    batches: Iterable[tuple[Batch, Numbers]], crop: Crop, name: str
) -> Generator[Batch]:
    """Yield each batch with its images on the GPU, decoding the next while the trainer works."""
    io = import_extra("torchvision.io", "cuda")
    # A new thread starts on GPU 0, so "cuda" is settled here, in the trainer's.
    index = torch.device(name).index
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    decoder = partial(io.decode_jpeg, mode=io.ImageReadMode.RGB, device=device)
    stream = torch.cuda.Stream(device)

    def work(item: tuple[Batch, Numbers]) -> Batch:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            images = decode_tensors(*item, crop, decoder, device)
        # nvJPEG writes on a stream of its own, so wait before the buffers are reused.
        stream.synchronize()
        return replace(item[0], images=images)

    with closing(map_ahead(work, batches, threads=1, budget=3)) as decoded:
        for batch in decoded:
            batch.images.record_stream(torch.cuda.current_stream(device))
            yield batch


def decode_tensors(batch: Batch, boxes: Numbers, crop: Crop, decoder: Decoder, device: Any) -> Any:
    """Return one uint8 tensor of (batch, height, width, RGB) on `device`."""
    joined = torch.frombuffer(bytearray().join(batch.images), dtype=torch.uint8)
    encoded = list(joined.split([len(image) for image in batch.images]))
    try:
        images = decoder(encoded)
    except RuntimeError:  # one image that nvJPEG lacks support for fails the whole call
        images = [_alone(decoder, *pair) for pair in zip(batch.keys, encoded, strict=True)]
    fitted = []
    for row, (left, top, width, height, _) in enumerate(boxes.tolist()):
        if images[row] is None:
            pixels = decode(batch.keys[row], batch.images[row], [left, top, width, height, 0], crop)
            part = torch.tensor(pixels, device=device).permute(2, 0, 1)[None]
        else:
            part = images[row][None, :, top : top + height, left : left + width]
        fitted.append(
            torch.nn.functional.interpolate(
                part.float(), (crop.height, crop.width), mode="bilinear", antialias=True
            )
        )
    stacked = torch.cat(fitted).round_().to(torch.uint8).permute(0, 2, 3, 1)
    mirrored = torch.tensor(boxes[:, 4] > 0, device=device).view(-1, 1, 1, 1)
    return torch.where(mirrored, stacked.flip(2), stacked).contiguous()


def _alone(decoder: Decoder, key: str, encoded: Any) -> Any:
    try:
        return decoder([encoded])[0]
    except RuntimeError as error:
        log.warning("Decoding %r on the CPU, since nvJPEG refused it: %s", key, error)
        return None
