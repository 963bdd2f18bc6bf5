"""The parts of the tests that load torch, which can clash with TensorFlow in one process."""

import io
import pickle
from itertools import islice

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shardkit
from shardkit.loading.decoding import Job
from shardkit.loading.nvjpeg import decode_tensors


def split(path):
    return shardkit.open_dataset(path)["train"]


def valid_keys(batch):
    return [key for key, valid in zip(batch.keys, batch.valid, strict=True) if valid]


def run(path, *, workers, state=None, steps=None, **options):
    """Return the loader's length, the batches' keys and the state after them."""
    dataset = split(path).to_torch(remainder="pad", memory="60KB", **options)
    if state:
        dataset.load_state_dict(state)
    context = "fork" if workers else None
    loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context=context)
    length, batches = len(loader), list(islice(loader, steps))
    state = dataset.state_dict(after=batches[-1] if workers else None)
    return length, [valid_keys(batch) for batch in batches], state


def persistent_epochs(path, context, copied):
    """Return epoch 0, epoch 1 and the rest of epoch 0 after three steps, from the same workers."""
    dataset = split(path).to_torch(10, remainder="pad", image_size=8)
    if copied:
        dataset = pickle.loads(pickle.dumps(dataset))
    loader = DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=context, persistent_workers=True
    )
    first = list(loader)
    dataset.set_epoch(1)
    second = list(loader)
    dataset.load_state_dict(dataset.state_dict(after=first[2]))
    dataset.set_epoch(dataset.epoch)
    return [[valid_keys(batch) for batch in epoch] for epoch in (first, second, list(loader))]


def state_without_a_batch(path):
    dataset = split(path).to_torch(10)
    next(iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")))
    return dataset.state_dict()


def batched_twice(path):
    next(iter(DataLoader(split(path).to_torch(10))))


def first_batch(path, **options):
    batch = next(iter(DataLoader(split(path).to_torch(5, **options), None)))
    return batch.keys, *(t.cpu().numpy() for t in (batch.images, batch.labels, batch.valid))


def map_style(path):
    train = split(path)
    train[0]  # the workers inherit an open file
    loader = DataLoader(
        train, 8, True, num_workers=2, collate_fn=list, multiprocessing_context="fork"
    )
    return [record for records in loader for record in records]


def has_cuda():
    return torch.cuda.is_available()


def through_tensors(path, refused, **options):
    """Run the GPU path's own code on the CPU, with Pillow in the place of nvJPEG."""

    def decoder(encoded):
        files = [tensor.numpy().tobytes() for tensor in encoded]
        if refused in files:
            raise RuntimeError("Unknown chroma subsampling")
        images = [np.array(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
        return [torch.from_numpy(image).permute(2, 0, 1) for image in images]

    feed = split(path).loader(5, **options)._feed
    epoch = feed.epoch(feed.options.start_of(feed.options.epoch), feed.place())
    (encoded,) = feed.encoded(epoch, epoch.windows(0))
    return decode_tensors(Job(feed.decoder, encoded, seeded=False), decoder, "cpu").numpy()


def with_tfrecord_package(path, shard):
    from tfrecord.reader import tfrecord_loader

    files = f"{path}/{shard}.tfrecord", f"{path}/index/{shard}.idx"
    wanted = {"image/filename": "byte", "image/encoded": "byte", "image/class/label": "int"}
    halves = (tfrecord_loader(*files, wanted, shard=(half, 2)) for half in range(2))
    return [
        (bytes(e["image/filename"]).decode(), bytes(e["image/encoded"]), e["image/class/label"][0])
        for half in halves
        for e in half
    ]
