"""The main job, run in an empty folder by an interpreter that has shardkit and no framework.

Given `with-kernel` or `without-kernel`, it also checks whether decoding uses the compiled kernel.
"""

import importlib.resources
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import shardkit
from shardkit.loading.pixels import why_slow

program = Path(sys.executable).with_name("shardkit")
assert Path(shardkit.__file__).is_relative_to(sys.prefix)
assert (importlib.resources.files("shardkit") / "py.typed").is_file()
if sys.argv[1:]:
    assert (why_slow() is None) == (sys.argv[1] == "with-kernel"), why_slow()

# Noise makes the files as large as photos, which are read in other ways than thumbnails.
noise = np.random.default_rng(0).integers(0, 9, (900, 1200), np.uint8)
for number in range(12):
    folder = Path("photos", ("dark", "light")[number // 6])
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise + number * 20).save(folder / f"{number}.jpg", quality=100)

for arguments in (
    "pack photos local",
    "pack photos beam --runner DirectRunner",
    "verify beam",
    "unpack beam unpacked",
    "report beam --out page.html",
):
    subprocess.run([program, *arguments.split()], check=True, stdout=subprocess.DEVNULL)
local, beam = (Path(name, "train-00000.tfrecord").read_bytes() for name in ("local", "beam"))
assert local == beam

packed, unpacked = (
    sorted((path.parent.name, path.read_bytes()) for path in Path(name).rglob("*.jpg"))
    for name in ("photos", "unpacked")
)
assert unpacked == packed

train = shardkit.open_dataset("beam")["train"]
assert len(list(train)) == 12
# Each picture has its own shade, so its pixels say which it is and what its label must be.
epoch = [
    (round(image.mean() / 20), int(label), image.shape)
    for batch in train.loader(4, image_size=16)
    for image, label in zip(batch.images, batch.labels, strict=True)
]
assert sorted(epoch) == [(number, number // 6, (16, 16, 3)) for number in range(12)], epoch

for extra, adapter in (("tensorflow", train.to_tf_dataset), ("torch", train.to_torch)):
    try:
        adapter(batch_size=2)
    except shardkit.ShardkitError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"{extra} is installed")
