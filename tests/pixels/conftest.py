import os

import pytest

from shardkit.loading.pixels import build, compiled, why_slow


@pytest.fixture(scope="session")
def kernels():
    """Every build of the kernel that this processor can run."""
    if reason := why_slow():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    variants = build.VARIANTS if compiled.load().has_avx2 else ["plain"]
    return [compiled.Kernel(build.PACKAGE / build.library_name(name)) for name in variants]


@pytest.fixture(params=["kernel", "pillow"])
def either_decoder(request, monkeypatch):
    if request.param == "kernel":
        request.getfixturevalue("kernels")
    else:
        monkeypatch.setattr(compiled, "load", lambda: "There is no kernel.")
