"""A kernel that is missing, stale or broken is reported, and never used."""

import shutil

import pytest

from shardkit.loading.pixels import build, compiled

load_anew = compiled.load.__wrapped__


@pytest.mark.parametrize(("compiler", "fault"), [("false", "failed"), ("no-cc", "does not run")])
def test_a_failed_build_names_the_compiler_and_leaves_nothing(
    monkeypatch, tmp_path, compiler, fault
):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(build.BuildFailed, match=f"`{compiler}` {fault}"):
        build.build(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_kernel_built_from_other_sources_is_not_used(kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "c"))
    assert isinstance(load_anew(), compiled.Kernel)
    with open(build.SOURCES / "image.h", "a") as header:
        header.write("\n")
    assert "not built" in load_anew()
    assert "`python -m shardkit.loading.pixels.build`" in load_anew()


def test_a_kernel_that_does_not_load_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "PACKAGE", tmp_path)
    (tmp_path / build.library_name("plain")).write_bytes(b"for another system")
    assert "does not load" in load_anew()
