"""Pictures of one white rectangle, so that the pixels say where its box must be."""

import io
import json

import numpy as np
from PIL import Image

import shardkit
from tests.support.awkward import STORED_AS
from tests.support.sources import write_tree

CATEGORIES = [{"id": 7, "name": "owl"}, {"id": 2, "name": "dog"}, {"id": 90, "name": "ant"}]


def picture(box, size=(96, 64), orientation=1, kind="JPEG"):
    """The box and the size are as a viewer shows the picture."""
    image, exif = Image.new("L", size), Image.Exif()
    image.paste(255, (box[0], box[1], box[0] + box[2], box[1] + box[3]))
    if orientation > 1:
        image, exif[0x0112] = image.transpose(STORED_AS[orientation]), orientation
    image.save(buffer := io.BytesIO(), kind, exif=exif)
    return buffer.getvalue()


def white(data):
    """Return x, y, width and height of the rectangle, with no orientation applied."""
    rows, columns = np.nonzero(np.array(Image.open(io.BytesIO(data)).convert("L")) > 127)
    return [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]


def box_of(number):
    return [8 + 4 * (number % 8), 4 + 2 * (number % 7), 24 + number % 5, 20]


def instances(numbers, size=(96, 64), **fields):
    """Return a COCO document with one object in each of the images `<number>.jpg`."""
    objects = [
        {"id": 100 + n, "image_id": n, "category_id": (2, 7)[n % 2], "bbox": box_of(n), **fields}
        for n in numbers
    ]
    images = [
        {"id": n, "file_name": f"{n}.jpg", "width": size[0], "height": size[1]} for n in numbers
    ]
    return {"images": images, "annotations": objects, "categories": [dict(c) for c in CATEGORIES]}


def captions(numbers):
    texts = [{"id": n, "image_id": n, "caption": f"Höhe {n} {i}"} for i in "ab" for n in numbers]
    return {"images": instances(numbers)["images"], "annotations": texts}


def saved(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def coco(folder, numbers=range(6), name="instances.json", **fields):
    write_tree(folder, {f"{n}.jpg": picture(box_of(n)) for n in numbers})
    return saved(folder / name, instances(numbers, **fields))


def with_masks(folder, numbers=range(8)):
    """Write images/ and masks/, and return each key's mask."""
    names = {n: f"{('cat', 'dog')[n % 2]}/{n}" for n in numbers}
    write_tree(folder / "images", {f"{its}.jpg": picture(box_of(n)) for n, its in names.items()})
    masks = {its: picture(box_of(n), kind="PNG") for n, its in names.items()}
    write_tree(folder / "masks", {f"{name}.png": mask for name, mask in masks.items()})
    return {f"{name}.jpg": mask for name, mask in masks.items()}


def records(dest, **options):
    return {r.key: r for split in shardkit.open_dataset(dest, **options).values() for r in split}


def column(dest, name, **options):
    return {key: record.meta.get(name) for key, record in records(dest, **options).items()}
