"""manifest.json: the commit point, and all that a reader needs to open a dataset."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from google_crc32c import value as crc32c

from shardkit.errors import DamagedDataset, ShardkitError, UsageError
from shardkit.format import layout

HASHES = {"checksum": "crc32c", "content": "xxh3_128", "order": "xxh3_64"}

_MIN_RECORD_BYTES = 100
_MAX_KEY_PARTS = 256
T = TypeVar("T")


class Checksum(NamedTuple):
    bytes: int
    crc32c: int


class Shard(NamedTuple):
    """A shard and its two indexes. Their names follow from its split and its place in it."""

    records: int
    data: Checksum
    index: Checksum  # type: ignore[assignment]  # hides tuple.index, which nothing uses
    idx: Checksum


class KeyTable(NamedTuple):
    """A lookup reads only the footer and one row group, whose pages carry their own checksums."""

    whole: Checksum
    footer: Checksum

    def entry(self) -> dict[str, Any]:
        return {**self.whole._asdict(), "footer": self.footer._asdict()}


@dataclass(frozen=True, kw_only=True)
class Commit:
    """One pack or append."""

    version: int
    plan: str
    source: list[str]
    kind: str
    root: str  # what the paths in the key table are relative to
    options: dict[str, Any]
    codecs: dict[str, str]
    class_count: int
    meta_count: int
    shards: dict[str, int]  # how many this commit added to each split
    keys: tuple[KeyTable, ...]  # the parts of its key table
    skipped: dict[str, dict[str, int]]  # by split and reason; not those skipped before as well
    left_out: dict[str, int]  # by reason: the lines of skipped.jsonl as of this commit
    converted: dict[str, int]  # by note
    ignored: dict[str, int]  # files that are no images, by extension or cause
    known: int  # images of the source that earlier commits had dealt with
    warnings: list[str]

    @property
    def key_tables(self) -> dict[str, KeyTable]:
        """The parts of the key table, by name."""
        return dict(zip(layout.keys_names(self.version, len(self.keys)), self.keys, strict=True))

    def entry(self) -> dict[str, Any]:
        return {**asdict(self), "keys": keys_entry(self.keys)}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    id: str
    classes: list[str] = field(default_factory=list)
    meta: dict[str, str] = field(default_factory=dict)
    commits: list[Commit] = field(default_factory=list)
    splits: dict[str, list[Shard]] = field(default_factory=dict)

    @property
    def version(self) -> int:
        return len(self.commits)

    @property
    def format_version(self) -> int:
        """The oldest format that holds this dataset, so that old releases read all they can."""
        beyond_1 = (
            "bytes" in self.meta.values(),  # attachments
            any(len(commit.keys) > 1 for commit in self.commits),
            any(len(shards) > layout.FIVE_DIGIT_SHARDS for shards in self.splits.values()),
        )
        return 2 if any(beyond_1) else 1

    @property
    def multi_label(self) -> bool:
        """Whether the labels are lists, in the meta column `labels`."""
        return any(commit.options.get("multi_label") for commit in self.commits[:1])

    @property
    def key_tables(self) -> dict[str, KeyTable]:
        """By name, oldest first."""
        return {name: table for commit in self.commits for name, table in commit.key_tables.items()}

    def checksums(self) -> dict[str, Checksum]:
        """Return the checksum of every key table, shard and index, by its name."""
        result = {name: table.whole for name, table in self.key_tables.items()}
        for split, shards in self.splits.items():
            for number, shard in enumerate(shards):
                result.update(zip(layout.shard_files(split, number), shard[1:], strict=True))
        return result

    def is_later_than(self, other: Manifest) -> bool:
        """Say whether this has all the commits of `other`, and more."""
        ours, theirs = ([commit.plan for commit in m.commits] for m in (self, other))
        return len(ours) > len(theirs) and ours[: len(theirs)] == theirs

    def added(self, version: int, split: str) -> range:
        """Return the numbers of the shards that one commit added to a split."""
        before = sum(commit.shards.get(split, 0) for commit in self.commits[: version - 1])
        return range(before, before + self.commits[version - 1].shards.get(split, 0))

    def at(self, version: int) -> Manifest:
        """Return the dataset as an earlier commit left it."""
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise UsageError(f"There is no version {version!r}: the last is {self.version}.")
        commits = self.commits[:version]
        ends = {split: self.added(version, split).stop for split in self.splits}
        splits = {split: self.splits[split][:end] for split, end in ends.items() if end}
        classes = self.classes[: commits[-1].class_count]
        meta = dict(islice(self.meta.items(), commits[-1].meta_count))
        return replace(self, commits=commits, splits=splits, classes=classes, meta=meta)

    def encode(self) -> bytes:
        document = {
            "format": "shardkit",
            "format_version": self.format_version,
            "id": self.id,
            "hashes": HASHES,
            "classes": self.classes,
            "meta": self.meta,
            "commits": [commit.entry() for commit in self.commits],
            "splits": {
                split: [_shard_entry(split, number, shard) for number, shard in enumerate(shards)]
                for split, shards in self.splits.items()
            },
        }
        return seal(document)

    @classmethod
    def decode(cls, data: bytes, where: str) -> Manifest:
        """Parse and check a manifest. `where` names the file in errors."""
        try:
            document = json.loads(data)
            if document["format"] != "shardkit":
                raise ValueError("it is not shardkit's")
            written = _count(document["format_version"], 1)
            if written > layout.FORMAT_VERSION and not _only_the_format_is_damaged(document):
                raise ShardkitError(
                    f"{where} is in format {written}, and this shardkit reads up to format "
                    f"{layout.FORMAT_VERSION}. Upgrade shardkit."
                )
            # Unless the file has been indented, its own bytes save spelling out the values again.
            checksum, as_stored = document.pop("checksum"), data.rpartition(b',"checksum":')[0]
            if checksum != crc32c(as_stored) and checksum != crc32c(_unclosed(document)):
                raise ValueError("its checksum does not match")
            return _parse(document)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            fault = f"{error} is missing" if isinstance(error, KeyError) else error
            message = f"{where} is damaged or is no shardkit manifest ({fault})."
            raise DamagedDataset(message) from error


def _only_the_format_is_damaged(document: dict[str, Any]) -> bool:
    """Say whether the checksum matches with a format that we know in place of the stated one."""
    rest = {name: value for name, value in document.items() if name != "checksum"}
    return any(
        document.get("checksum") == crc32c(_unclosed({**rest, "format_version": known}))
        for known in range(1, layout.FORMAT_VERSION + 1)
    )


def seal(document: dict[str, Any]) -> bytes:
    """Return the document as JSON, ending in the checksum of all that comes before."""
    text = _unclosed(document)
    return b'%s,"checksum":%d}\n' % (text, crc32c(text))


def _unclosed(document: dict[str, Any]) -> bytes:
    """Made from the values, so that a manifest which an editor has indented still matches."""
    return json.dumps(document, separators=(",", ":")).encode()[:-1]


def _shard_entry(split: str, number: int, shard: Shard) -> dict[str, Any]:
    return {
        "name": layout.shard_name(split, number),
        "records": shard.records,
        **shard.data._asdict(),
        "index": shard.index._asdict(),
        "idx": shard.idx._asdict(),
    }


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"found {value!r:.40} in place of a {kind.__name__}")
    return value


def _count(value: Any, low: int = 0, high: int = 1 << 50) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is no possible count or size")
    return value


def _counts(value: Any) -> dict[str, int]:
    return {name: _count(count) for name, count in value.items()}


def _parse_checksum(entry: Any) -> Checksum:
    return Checksum(_count(entry["bytes"]), _count(entry["crc32c"], 0, 0xFFFFFFFF))


def _parse_shard(split: str, number: int, entry: Any) -> Shard:
    if entry["name"] != layout.shard_name(split, number):
        raise ValueError(f"shard {number} of {split} is named {entry['name']!r:.80}")
    data = _parse_checksum(entry)
    records = _count(entry["records"], 1, data.bytes // _MIN_RECORD_BYTES)
    return Shard(records, data, _parse_checksum(entry["index"]), _parse_checksum(entry["idx"]))


def keys_entry(parts: Sequence[KeyTable]) -> Any:
    """Return a key table as JSON has it: an object, or a list of them if it is in parts."""
    return parts[0].entry() if len(parts) == 1 else [part.entry() for part in parts]


def parse_keys(entry: Any) -> tuple[KeyTable, ...]:
    parts = entry if isinstance(entry, list) else [entry]
    _count(len(parts), 1, _MAX_KEY_PARTS)
    return tuple(map(_parse_key_table, parts))


def _parse_key_table(entry: Any) -> KeyTable:
    whole, footer = _parse_checksum(entry), _parse_checksum(entry["footer"])
    _count(footer.bytes, 0, whole.bytes)
    return KeyTable(whole, footer)


def parse_commit(entry: Any) -> Commit:
    values = {option.name: entry[option.name] for option in fields(Commit)}
    for name in ("shards", "left_out", "converted", "ignored"):
        values[name] = _counts(entry[name])
    for name, kind in (("root", str), ("source", list), ("options", dict), ("warnings", list)):
        _typed(entry[name], kind)
    values["skipped"] = {split: _counts(counts) for split, counts in entry["skipped"].items()}
    values["keys"] = parse_keys(entry["keys"])
    return Commit(**values)


def _parse(document: Any) -> Manifest:
    for split in document["splits"]:
        if not layout.is_split_name(split):
            raise ValueError(f"{split!r:.80} cannot name a split")
    manifest = Manifest(
        id=_typed(document["id"], str),
        classes=[_typed(name, str) for name in document["classes"]],
        meta={name: _typed(kind, str) for name, kind in document["meta"].items()},
        commits=[parse_commit(entry) for entry in document["commits"]],
        splits={
            split: [_parse_shard(split, number, entry) for number, entry in enumerate(entries)]
            for split, entries in document["splits"].items()
        },
    )
    numbers = [commit.version for commit in manifest.commits]
    if not numbers or numbers != list(range(1, len(numbers) + 1)):
        raise ValueError("its commits are not numbered from 1")
    for split, shards in manifest.splits.items():
        if manifest.added(manifest.version, split).stop != len(shards):
            raise ValueError(f"its commits and its shards of {split} do not agree")
    return manifest
