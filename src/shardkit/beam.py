"""Packing as Apache Beam transforms."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardkit.engines.beam.transforms import PackImages, PackRows

__all__ = ["PackImages", "PackRows"]


def __getattr__(name: str) -> Any:
    # Beam takes seconds to load. A refusal and the pool's processes need none of it.
    if name not in __all__:
        raise AttributeError(f"module 'shardkit.beam' has no attribute {name!r}")
    return getattr(importlib.import_module("shardkit.engines.beam.transforms"), name)
