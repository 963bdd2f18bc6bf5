"""The files with which `tfds.builder_from_directory` opens a dataset."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from shardkit.format.keys import LABEL_SETS, META_PREFIX
from shardkit.format.layout import FIVE_DIGIT_SHARDS
from shardkit.format.manifest import Manifest

INFO = "dataset_info.json"
FEATURES = "features.json"
LABELS = "image.class.label.labels.txt"  # under any other name, TFDS silently numbers the classes

_IMAGE, _LABEL = "image/encoded", "image/class/label"
_DTYPES = {
    **dict.fromkeys(("string", "json", "bytes"), "string"),
    "int": "int64",
    "float": "float32",
    "bool": "bool",
}


def tfds_files(manifest: Manifest) -> dict[str, bytes]:
    """Return the content of each file by its name. They follow from the manifest alone."""
    return {
        INFO: _encoded(_info(manifest)),
        FEATURES: _encoded(_features(manifest)),
        LABELS: "".join(f"{line}\n" for line in _label_lines(manifest.classes)).encode(),
    }


def _encoded(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def _info(manifest: Manifest) -> dict[str, Any]:
    target = META_PREFIX + LABEL_SETS if manifest.multi_label else _LABEL
    return {
        "name": "shardkit",
        "version": f"{manifest.version}.0.0",
        "fileFormat": "tfrecord",
        "splits": [
            {
                "name": split,
                "numBytes": str(sum(shard.data.bytes for shard in shards)),
                "shardLengths": [str(shard.records) for shard in shards],
                "filepathTemplate": "{SPLIT}-{SHARD_INDEX}.tfrecord",
            }
            for split, shards in manifest.splits.items()
            # Past that, TFDS would look for six digits in the name of every shard.
            if len(shards) <= FIVE_DIGIT_SHARDS
        ],
        "supervisedKeys": {"tuple": {"items": [{"featureKey": _IMAGE}, {"featureKey": target}]}},
    }


def _features(manifest: Manifest) -> dict[str, Any]:
    # With three channels named here, TFDS decodes a grey JPEG to RGB too.
    image = {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8", "encodingFormat": "jpeg"}
    classes = {"numClasses": str(len(manifest.classes))}
    features = {
        _IMAGE: _feature("image_feature.Image", image=image),
        _LABEL: _feature("class_label_feature.ClassLabel", classLabel=classes),
        "image/filename": _feature("text_feature.Text", text={}),
        "image/height": _tensor("int"),
        "image/width": _tensor("int"),
        **{
            META_PREFIX + name: _tensor(kind, optional=True) for name, kind in manifest.meta.items()
        },
    }
    return _feature("features_dict.FeaturesDict", featuresDict={"features": features})


def _feature(python_class: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{python_class}", **content}


def _tensor(kind: str, *, optional: bool = False) -> dict[str, Any]:
    item = kind.removeprefix("list<").removesuffix(">")
    tensor: dict[str, Any] = {"shape": {}, "dtype": _DTYPES[item], "encoding": "none"}
    if item != kind:
        tensor["shape"] = {"dimensions": ["-1"]}  # an absent list reads as an empty one
    elif optional:
        tensor["optional"] = True
    return _feature("tensor_feature.Tensor", tensor=tensor)


def _label_lines(classes: Sequence[str]) -> list[str]:
    """Return one distinct line a class.

    TFDS strips each line and skips empty ones, which would shift or merge labels. A name that would
    not come through is written as a JSON string.
    """
    taken, lines = set(classes), []
    for name in classes:
        if name.splitlines() != [name.strip()] or name != name.strip():
            while name in taken:
                name = json.dumps(name)
            taken.add(name)
        lines.append(name)
    return lines
