"""The small text files that options name: --classes and --exclude."""

from __future__ import annotations

import io
import json

from shardkit.errors import UsageError
from shardkit.format.keys import ANY_SPLIT
from shardkit.format.layout import is_split_name
from shardkit.options import PackOptions
from shardkit.sources.base import BACKGROUND
from shardkit.storage import open_file


def read_lines(location: str, options: PackOptions) -> list[str]:
    store, name = open_file(location, options.access)
    try:
        text = io.TextIOWrapper(io.BytesIO(store.read(name)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise UsageError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None
    return text.split("\n")


def listed_classes(options: PackOptions) -> list[str] | None:
    """Return the classes that --classes fixes, with `background` first if that is asked for."""
    if options.classes is None:
        return None
    if isinstance(options.classes, str):
        names = [line.strip() for line in read_lines(options.classes, options) if line.strip()]
    else:
        names = list(options.classes)
    if options.first_label and names[:1] != [BACKGROUND]:
        names.insert(0, BACKGROUND)
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise UsageError(f"--classes names {name} twice. Give each class once, a line each.")
        seen.add(name)
    return names


def read_exclusions(location: str, options: PackOptions) -> set[tuple[str, str]]:
    """Return (split, key) for each line: a key, `split<TAB>key`, or a line of skipped.jsonl."""
    entries = set()
    for number, line in enumerate(read_lines(location, options), 1):
        split, tab, key = line.partition("\t")
        if line.startswith('{"'):
            try:
                row = json.loads(line)
                entries.add((str(row.get("split") or ANY_SPLIT), str(row["key"])))
            except (ValueError, KeyError):
                raise UsageError(f'{location}, line {number}: expected {{"key": ...}}.') from None
        elif tab and key and is_split_name(split.lower()):
            entries.add((split.lower(), key.strip()))
        elif line.strip():
            entries.add((ANY_SPLIT, line.strip().removeprefix("./")))
    return entries
