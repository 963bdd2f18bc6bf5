"""The options of a pack, checked once and then frozen."""

from __future__ import annotations

import codecs
import difflib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from shardkit.errors import UsageError
from shardkit.format.layout import MAX_RECORD_BYTES, MAX_SHARDS, is_split_name
from shardkit.storage import Access, canonical
from shardkit.text import format_size, parse_size

MIN_SHARD_BYTES = 1000


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def split_name(value: object, option: str) -> str:
    name = str(value).strip().lower()
    if not is_split_name(name):
        raise UsageError(
            f"{option}: {value!r} cannot name a split. Use letters, digits and _, starting with "
            "a letter, and not `all`."
        )
    return name


def _whole(low: int, high: int, value: Any, option: str) -> int:
    if re.fullmatch(r"[0-9]{1,20}", str(value).strip()) and low <= int(value) <= high:
        return int(value)
    raise UsageError(f"{option} must be a whole number from {low:,} to {high:,}, not {value!r}.")


def _size(low: int, high: int, value: Any, option: str) -> int:
    size = parse_size(value, option)
    if not low <= size <= high:
        raise UsageError(
            f"{option} must be from {format_size(low)} to {format_size(high)}, not {value!r}. "
            "Give a unit, as in 128MB."
        )
    return size


def _choice(choices: tuple[str, ...], value: Any, option: str) -> str:
    if str(value).lower() not in choices:
        raise UsageError(f"{option} must be one of {', '.join(choices)}; not {value!r}.")
    return str(value).lower()


def _per_split(value: Any, option: str, example: str) -> dict[str, Any]:
    items = value.items() if isinstance(value, Mapping) else str(value).split(",")
    pairs = [item.split("=") if isinstance(item, str) else item for item in items]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise UsageError(f"{option} must look like {example}, not {value!r}.")
    named = {split_name(name, option): amount for name, amount in pairs}
    if len(named) != len(pairs):
        raise UsageError(f"{option} names a split twice: {value!r}.")
    return dict(sorted(named.items()))


def _num_shards(value: Any, option: str) -> int | dict[str, int]:
    if not isinstance(value, Mapping) and "=" not in str(value):
        return _whole(1, MAX_SHARDS, value, option)
    counts = _per_split(value, option, "1024 or train=1024,val=128")
    return {name: _whole(1, MAX_SHARDS, count, option) for name, count in counts.items()}


def _share(value: Any) -> float:
    """Read 0.1 or 10%. Anything else is NaN, which fails every comparison."""
    text = str(value).strip()
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan


def _fractions(value: Any, option: str) -> dict[str, float]:
    example = "train=0.9,val=0.1"
    shares = {name: _share(share) for name, share in _per_split(value, option, example).items()}
    if not (all(share > 0 for share in shares.values()) and abs(sum(shares.values()) - 1) < 1e-6):
        raise UsageError(f"{option} needs shares that add up to 1, as in {example}; not {value!r}.")
    return shares


def _fraction(value: Any, option: str) -> float:
    if not 0 < (share := _share(value)) <= 1:
        raise UsageError(f"{option} must be a share such as 0.1 or 10%, not {value!r}.")
    return share


def _split_map(value: Any, option: str) -> dict[str, str]:
    """Return split names by what stands for them, which is compared in lower case."""
    items = value.items() if isinstance(value, Mapping) else value.split(",")
    pairs = [item.rsplit("=", 1) if isinstance(item, str) else item for item in items]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise UsageError(f"{option} must look like 0=train,1=val; not {value!r}.")
    names = {str(old).strip().lower(): split_name(new, option) for old, new in pairs}
    if len(names) != len(pairs):
        raise UsageError(f"{option} names a value twice: {value!r}.")
    return dict(sorted(names.items()))


def _skip_limit(value: Any, option: str) -> str:
    text = str(value).replace(" ", "")
    if re.fullmatch(r"[0-9]{1,20}", text) or (text.endswith("%") and 0 <= _share(text) <= 1):
        return text
    raise UsageError(f"{option} must be a count such as 500 or a share such as 2%, not {value!r}.")


def _pattern(value: Any, option: str) -> str:
    try:
        compiled = re.compile(value)
        compiled.search("")  # which refuses a pattern of bytes
    except (re.error, TypeError, OverflowError) as error:
        raise UsageError(f"{option} {value!r} is not a regular expression: {error}.") from None
    if not compiled.groups:
        raise UsageError(f"{option} {value!r} needs a (group) around the part to take.")
    return str(compiled.pattern)


def _encoding(value: Any, option: str) -> str:
    try:
        "".encode(value)
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"{option} {value!r} is unknown. Try cp1252 or utf-16.") from None
    return codecs.lookup(value).name


def _names(value: Any, _option: str) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    if isinstance(names, set | frozenset):  # which has another order in each run
        names = sorted(names)
    return [name.strip() for name in names if name.strip()]


def _extensions(value: Any, option: str) -> list[str]:
    names = sorted({name.lower().removeprefix(".") for name in _names(value, option)})
    if not names or not all(re.fullmatch("[a-z0-9]{1,12}", name) for name in names):
        raise UsageError(f"{option} takes extensions such as avif,ppm; not {value!r}.")
    return names


def _location(value: Any, _option: str) -> str:
    return canonical(value)


def _file_or_names(value: Any, _option: str) -> str | list[str]:
    return canonical(value) if isinstance(value, str | os.PathLike) else [str(v) for v in value]


def folder_and_pattern(location: str) -> tuple[str, str]:
    """Divide what --attach gives, such as `masks/*_mask.png`. The pattern may be empty."""
    folder, _, name = location.rpartition("/")
    return (folder or "/", name) if "*" in name else (location, "")


def _attachments(value: Any, option: str) -> dict[str, str]:
    """Take a mapping, or one or more texts such as `mask=masks` or `mask=masks,depth=maps`."""
    if isinstance(value, Mapping):
        pairs: list[Any] = list(value.items())
    else:
        texts = [value] if isinstance(value, str) else value
        pairs = [part.split("=", 1) for text in texts for part in re.split(r",(?=\w+=)", text)]
    if not pairs or not all(len(pair) == 2 and re.fullmatch(r"\w+", pair[0]) for pair in pairs):
        raise UsageError(f"{option} must look like mask=FOLDER, not {value!r}.")
    named = {name: canonical(location) for name, location in pairs}
    if len(named) != len(pairs):
        raise UsageError(f"{option} gives a name twice. Give each folder a name of its own.")
    for location in named.values():
        if location.count("*") > bool(folder_and_pattern(location)[1]):
            raise UsageError(
                f"{option} takes one * for the image's name, in the last part of the path, as in "
                f"masks/*_mask.png; not {location!r}."
            )
    return dict(sorted(named.items()))


def _text(value: Any, _option: str) -> str:
    return str(value)


def _switch(value: Any, option: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{option} must be True or False, not {value!r}.")
    return value


def _mode(value: Any, option: str) -> bool | None:
    """A switch that is recorded. Off is the same as not given, as in datasets from before it."""
    return _switch(value, option) or None


def _option(parse: Callable[[Any, str], Any]) -> Any:
    return field(default=None, metadata={"parse": parse})


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    """What the user asked for. None means not given, so that a manifest can supply the value."""

    shard_size: int | None = _option(partial(_size, MIN_SHARD_BYTES, 10**12))
    num_shards: int | Mapping[str, int] | None = _option(_num_shards)
    multiple_of: int | None = _option(partial(_whole, 1, MAX_SHARDS))
    seed: int | None = _option(partial(_whole, 0, 2**63 - 1))

    check: str | None = _option(partial(_choice, ("decode", "header")))
    resize: int | None = _option(partial(_whole, 1, 65_500))
    quality: int | None = _option(partial(_whole, 1, 100))
    orientation: str | None = _option(partial(_choice, ("upright", "keep")))
    salvage: bool | None = _option(_switch)
    max_image_bytes: int | None = _option(partial(_size, 1, MAX_RECORD_BYTES * 9 // 10))
    max_image_pixels: int | None = _option(partial(_whole, 1, 65_500**2))
    max_skipped: str | None = _option(_skip_limit)

    labels: str | None = _option(partial(_choice, ("top", "parent", "path", "none")))
    label_pattern: str | None = _option(_pattern)
    classes: str | Sequence[str] | None = _option(_file_or_names)
    sort_classes: bool | None = _option(_mode)
    multi_label: bool | None = _option(_mode)
    first_label: int | None = _option(partial(_whole, 0, 1))

    split_name: str | None = _option(split_name)
    split: Mapping[str, float] | None = _option(_fractions)
    stratify: bool | None = _option(_mode)
    split_map: Mapping[str, str] | None = _option(_split_map)
    group_column: str | None = _option(_text)
    group_pattern: str | None = _option(_pattern)

    image_root: str | None = _option(_location)
    loose_paths: bool | None = _option(_mode)
    columns: Sequence[str] | None = _option(_names)
    archive_folders: bool | None = _option(_mode)
    image_column: str | None = _option(_text)
    path_column: str | None = _option(_text)
    label_column: str | None = _option(_text)
    split_column: str | None = _option(_text)
    meta_columns: Sequence[str] | None = _option(_names)
    list_columns: Sequence[str] | None = _option(_names)
    encoding: str | None = _option(_encoding)
    extensions: Sequence[str] | None = _option(_extensions)
    exclude: str | None = _option(_location)

    attach: Mapping[str, str] | None = _option(_attachments)
    attach_optional: bool | None = _option(_mode)
    drawn_upright: bool | None = _option(_mode)

    update: str | None = _option(_location)
    keep_classes: Sequence[str] | None = _option(_names)
    renumber: bool | None = _option(_mode)
    share: float | None = _option(_fraction)
    key_prefixes: Sequence[str] | None = _option(_names)

    append: bool | None = _option(_switch)
    keep_stored: bool | None = _option(_switch)
    restart: bool | None = _option(_switch)
    dry_run: bool | None = _option(_switch)
    workers: int | None = _option(partial(_whole, 1, 1024))
    anonymous: bool | None = _option(_switch)
    billing_project: str | None = _option(_text)

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not None:
                try:
                    parsed = option.metadata["parse"](value, flag(option.name))
                except (TypeError, AttributeError):
                    raise UsageError(f"{flag(option.name)} cannot be {value!r}.") from None
                object.__setattr__(self, option.name, parsed)
        for one, other in (("shard_size", "num_shards"), ("split", "split_name")):
            if getattr(self, one) and getattr(self, other):
                raise UsageError(f"Give {flag(one)} or {flag(other)}, not both.")
        if self.labels and self.label_pattern:
            raise UsageError("Give --labels or --label-pattern, not both.")
        if self.keep_classes == []:
            raise UsageError("--keep-classes needs class names, as in cat,dog.")
        if self.renumber and not self.keep_classes:
            raise UsageError("--renumber goes with --keep-classes.")
        if self.drawn_upright and self.orientation == "keep":
            raise UsageError("Give --drawn-upright or --orientation keep, not both.")
        if self.keep_stored and not self.append:
            raise UsageError("--keep-stored goes with --append.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> PackOptions:
        known = [option.name for option in fields(cls)]
        for name in keywords.keys() - set(known):
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise UsageError(f"There is no option {name}.{hint}")
        return cls(**keywords)

    @property
    def access(self) -> Access:
        return Access(bool(self.anonymous), self.billing_project)

    def locations(self) -> Iterator[tuple[str, str]]:
        """Yield each file or folder that an option names, after that option's flag."""
        for option in fields(self):
            if option.metadata["parse"] in (_location, _file_or_names, _attachments):
                value = getattr(self, option.name)
                named = value.values() if isinstance(value, Mapping) else [value]
                yield from ((flag(option.name), one) for one in named if isinstance(one, str))

    def skips_allowed(self, images: int) -> int:
        """Return how many of a split's `images` may be skipped in this run."""
        if self.max_skipped is None:
            return max(images // 100, 100)
        if self.max_skipped.endswith("%"):
            return math.floor(images * _share(self.max_skipped) + 1e-9)
        return int(self.max_skipped)
