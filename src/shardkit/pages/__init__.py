"""HTML pages that are one file each, with nothing to fetch: the dataset's and bench's reports.

`render` fills a template from `templates/`. `charts` draws inline SVG for it, and `numbers` writes
quantities for people to read. What a page says is decided by its caller.
"""

from shardkit.pages.rendering import render

__all__ = ["render"]
