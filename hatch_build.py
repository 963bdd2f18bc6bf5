"""Builds the decoding kernel into the wheel. Without a C compiler the wheel is pure Python."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

PACKAGE = "shardkit/loading/pixels"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = Path(self.root, "src", PACKAGE)
        # Not an import, which would load shardkit before its dependencies are installed.
        builder = runpy.run_path(str(sources / "build.py"))
        self._scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        try:
            libraries = builder["build"](sources if editable else Path(self._scratch.name))
        except builder["BuildFailed"] as failure:
            self.app.display_warning(f"shardkit will decode more slowly. {failure}")
            return
        if not editable:
            build_data["force_include"] |= {str(one): f"{PACKAGE}/{one.name}" for one in libraries}
            build_data["pure_python"] = False
            # The kernel does not call Python, so any version of Python can load it.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))
            build_data["tag"] = f"py3-none-{platform}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
