"""This copy of shardkit as a wheel for workers, made with no build tool and no network.

It is pure Python, since the workers' platform need not be this machine's. The compiled decoding
kernel is therefore left out, which costs nothing: only the training loader uses it.
"""

from __future__ import annotations

import base64
import hashlib
import re
import zipfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

import shardkit
from shardkit import images

_NAME = f"shardkit-{shardkit.__version__}-py3-none-any.whl"

_FOR_PEOPLE = {"click", "jinja2", "matplotlib", "rich"}  # workers draw and print nothing
_TAGS = "Wheel-Version: 1.0\nGenerator: shardkit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def codec_pins() -> list[str]:
    """Return requirements that make a worker convert images to the same bytes as this machine."""
    pinned = images.codec_versions()
    with suppress(PackageNotFoundError):
        pinned["pillow-heif"] = version("pillow-heif")
    return [f"{name}=={number}" for name, number in pinned.items()]


def worker_requirements() -> list[str]:
    """Return what packing needs."""
    needed = [line for line in requires("shardkit") or () if "extra ==" not in line]
    left_out = _FOR_PEOPLE | images.codec_versions().keys()
    others = [line for line in needed if re.split(r"[^\w.-]", line)[0].lower() not in left_out]
    return others + codec_pins()


def build_wheel(folder: Path) -> Path:
    package, info = Path(shardkit.__file__).parent, f"shardkit-{shardkit.__version__}.dist-info"
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and path.suffix != ".so" and path.parent.name != "__pycache__"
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
