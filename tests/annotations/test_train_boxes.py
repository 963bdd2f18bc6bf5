"""examples/train_boxes.py, in a process of its own as everything with torch is."""

from pathlib import Path

import pytest

from tests.annotations.drawn import coco
from tests.support.inline import pack
from tests.support.processes import output, python

pytestmark = pytest.mark.slow


EXAMPLE = Path(__file__).parents[2] / "examples/train_boxes.py"
CHECK = """
import runpy, sys, functools, numpy as np, shardkit
example = runpy.run_path(sys.argv.pop(1))
train = shardkit.open_dataset(sys.argv[1])["train"]
transform = functools.partial(example["with_boxes"], {"dog": 0, "owl": 1})
options = {"image_size": 64, "crop": "random", "crop_area": 0.5, "flip": True}
(batch,) = train.loader(16, sample_transform=transform, **options)
assert 0 < batch.flipped.sum() < 16
for key, image, boxes in zip(batch.keys, *batch.images):
    for label, *box in boxes:
        rows, columns = np.nonzero(image[0] > 0.5)
        seen = [(n.min() + n.max() + 1) / 2 for n in (columns, rows)]
        seen += [np.ptp(n) + 1 for n in (columns, rows)]
        print(label == int(key[:-4]) % 2 and np.abs(np.array(box) * 64 - seen).max() < 1.5)
example["main"]()
"""


def test_its_boxes_follow_the_crops_and_its_loss_falls(source, dest):
    pack(coco(source, range(16)), dest)
    (lines,) = output(python("-c", CHECK, EXAMPLE, dest, "--batch-size", 4, "--workers", 0))
    followed, losses = lines[:-10], [float(line.split()[-1]) for line in lines[-10:]]
    assert len(followed) > 12 and set(followed) == {"True"}
    assert losses[-1] < losses[0] / 4
