"""This copy of shardkit as a wheel for workers, made with no build tool and no network."""

from __future__ import annotations

import base64
import hashlib
import re
import zipfile
from importlib.metadata import requires
from pathlib import Path

import shardkit
from shardkit import images

_NAME = f"shardkit-{shardkit.__version__}-py3-none-any.whl"

_FOR_PEOPLE = {"click", "jinja2", "matplotlib", "rich"}  # workers draw and print nothing
_TAGS = "Wheel-Version: 1.0\nGenerator: shardkit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def worker_requirements() -> list[str]:
    """Return what packing needs. The codecs are pinned, since they decide converted bytes."""
    pinned = images.codec_versions()
    needed = [line for line in requires("shardkit") or () if "extra ==" not in line]
    left_out = _FOR_PEOPLE | pinned.keys()
    others = [line for line in needed if re.split(r"[^\w.-]", line)[0].lower() not in left_out]
    return others + [f"{name}=={version}" for name, version in pinned.items()]


def build_wheel(folder: Path) -> Path:
    package, info = Path(shardkit.__file__).parent, f"shardkit-{shardkit.__version__}.dist-info"
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(package).parts
    }
    metadata = ["Metadata-Version: 2.1", "Name: shardkit", f"Version: {shardkit.__version__}"]
    metadata += [f"Requires-Dist: {line}" for line in worker_requirements()]
    files[f"{info}/METADATA"] = "".join(f"{line}\n" for line in metadata).encode()
    files[f"{info}/WHEEL"] = _TAGS.encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(folder / _NAME, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return folder / _NAME


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
