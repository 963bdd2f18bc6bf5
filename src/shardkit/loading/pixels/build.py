"""Compiles the kernel. Installing shardkit does so, and so does running this module:

    python -m shardkit.loading.pixels.build

The kernel is a plain shared library that knows nothing of Python. On x86-64 it is built twice, for
any processor and for those with AVX2, and one is chosen when it is loaded. A library's name holds
a digest of the sources, so one that is left over from other sources is never used.

The build hook runs this file before anything is installed: it may import only the standard library.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "c"

VARIANTS: dict[str, list[str]] = {"plain": []}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ["-mavx2", "-mbmi", "-mbmi2"]

# Fused multiplies and adds would round the weights differently from one processor to the next.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden"]


class BuildFailed(Exception):
    """There is no C compiler, or it refused the sources."""


def library_name(variant: str) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    digest = hashlib.sha256(sources).hexdigest()[:12]
    return f"kernel-{platform.machine()}-{variant}-{digest}.so"


def build(folder: Path = PACKAGE) -> list[Path]:
    """Put every variant in `folder`, in place of any earlier ones, and return their paths."""
    libraries = [folder / library_name(variant) for variant in VARIANTS]
    # A library is moved into place whole, since a running program may have the old one loaded.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for library, flags in zip(libraries, VARIANTS.values(), strict=True):
            compile_sources(Path(scratch, library.name), ["-shared", *flags])
        for library in libraries:
            Path(scratch, library.name).replace(library)
    for stale in set(folder.glob("kernel-*.so")) - set(libraries):
        stale.unlink()
    return libraries


def compile_sources(output: Path, arguments: Sequence[str]) -> None:
    """Run the compiler that CC names, or `cc`, with CFLAGS and then our own flags."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    users_flags = shlex.split(os.environ.get("CFLAGS", ""))
    sources = map(str, sorted(SOURCES.glob("*.c")))
    command = [*compiler, *users_flags, *FLAGS, *arguments, *sources, "-o", str(output), "-lm"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildFailed(f"The C compiler `{compiler[0]}` does not run ({error}).") from error
    except subprocess.CalledProcessError as error:
        raise BuildFailed(f"The C compiler `{compiler[0]}` failed.\n{error.stderr}") from error


if __name__ == "__main__":
    try:
        print(*build(), sep="\n")
    except (BuildFailed, OSError) as failure:
        raise SystemExit(f"The kernel was not built. {failure}") from None
