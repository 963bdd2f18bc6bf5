"""The versions of the libraries that decide a converted image's bytes."""

from __future__ import annotations

from functools import cache
from importlib.metadata import version

from shardkit.errors import import_extra

_version = cache(version)  # every write task asks, and a search of the path takes milliseconds


def codec_versions() -> dict[str, str]:
    """Return the versions without loading the codecs. Each wheel brings its own libjpeg-turbo."""
    return {name: _version(name) for name in ("pillow", "simplejpeg")}


def require_heic() -> None:
    """Raise a ShardkitError that names the extra, unless HEIC files can be read."""
    import_extra("pillow_heif", "heic")
