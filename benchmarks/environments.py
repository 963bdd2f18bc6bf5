"""A virtual environment for each peer, made under the work folder on first use.

python -m benchmarks.environments     makes them all ahead of time
"""

from __future__ import annotations

import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks import sets

_NUMPY = "numpy==2.4.6"
_PILLOW = "pillow==13.0.0"
_TFRECORD = f"tfrecord==1.14.6 crc32c==2.9.post0 {_NUMPY}"

# The arguments of each `pip install`, in order.
INSTALLS = {
    "pillow": [_PILLOW],
    "array_record": [f"array-record==0.10.0 {_TFRECORD}"],
    "tfrecord": [_TFRECORD],
    "webdataset": [f"webdataset==1.0.2 {_NUMPY}"],
    "tensorflow": [
        f"tensorflow==2.22.0 tensorflow-datasets==4.9.10 importlib-resources {_NUMPY} {_PILLOW}"
    ],
    # torchvision is left out: litdata needs it only for video and for decoding.
    "litdata": [
        "torch==2.13.0 lightning-utilities==0.15.3 boto3==1.45.8 obstore==0.12.1 requests==2.34.2 "
        f"tifffile==2026.3.3 tqdm==4.70.2 {_NUMPY} {_PILLOW}",
        "--no-deps litdata==0.2.76",
    ],
    "beam": [f"apache-beam==2.78.0 google-crc32c==1.9.1 {_TFRECORD}"],
    "lance": [f"pylance==15.0.0 {_NUMPY}"],
    # Its clients for five clouds are left out. It imports torchvision and transformers at once.
    "mosaic": [
        "torch==2.14.1 torchvision==0.29.1 transformers<5 numpy<2.2 pandas xxhash<4 zstd<2 brotli "
        "python-snappy<1 catalogue<3 tqdm<5",
        "--no-deps mosaicml-streaming==0.13.0",
    ],
    "dali": [f"nvidia-dali-cuda120==2.4.0 {_NUMPY}"],
    "py-spy": ["py-spy==0.4.1"],
}

_LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def python(name: str) -> Path:
    """Return the interpreter of one environment, installing it if need be."""
    home = sets.work() / "peers" / name
    interpreter, stamp, wanted = home / "bin/python", home / "installed", "\n".join(INSTALLS[name])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {name} into {home}", file=sys.stderr, flush=True)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for arguments in INSTALLS[name]:
            pip = [str(interpreter), "-m", "pip", "install", "--quiet", *arguments.split()]
            subprocess.run(pip, check=True, stdout=sys.stderr)
        stamp.write_text(wanted)
    return interpreter


@cache
def loopback_only() -> list[str]:
    """Return a prefix that runs a command with no network but its own loopback, or [] if this
    system does not allow that."""
    try:
        subprocess.run([*_LOOPBACK_ONLY, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return _LOOPBACK_ONLY


def confined_to(folder: Path) -> dict[str, str]:
    """Return the variables that keep the peers' own files in `folder`, and the peers offline."""
    return {
        "TMPDIR": str(folder),
        # litdata deletes these two, which by default are `data` and `chunks` in the temp folder.
        "DATA_OPTIMIZER_CACHE_FOLDER": str(folder / "chunks"),
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(folder / "data"),
        "LITDATA_CACHE_DIR": str(folder / "cache"),
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "KERAS_HOME": str(folder / "keras"),
        "NO_GCE_CHECK": "true",
    }


def main() -> None:
    for name in INSTALLS:
        python(name)


if __name__ == "__main__":
    main()
