"""Step 1: a list of any format, on disk or in a bucket, becomes a sheet."""

from __future__ import annotations

import io
import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from shardkit.errors import NotFound, ShardkitError
from shardkit.format.index import open_parquet
from shardkit.format.keys import META_TYPES
from shardkit.options import PackOptions
from shardkit.sources.base import check_count
from shardkit.sources.containers.fetching import read_member
from shardkit.sources.containers.names import inside_archive
from shardkit.sources.lists import delimited, format_of, lines
from shardkit.sources.lists.cells import TEXT, Column
from shardkit.sources.lists.sheet import SAMPLE_ROWS, Sheet
from shardkit.storage import open_file
from shardkit.storage.threads import map_ahead
from shardkit.text import format_size

MAX_LIST_BYTES = 20 * 10**9  # of one file, which is held in memory while it is parsed


@dataclass(frozen=True)
class Content:
    """The bytes of one list file."""

    name: str
    data: pa.Buffer
    codec: str

    @classmethod
    def of(cls, name: str, data: bytes, encoding: str | None) -> Content:
        """Copy `data` to Arrow's memory, which its threads can free after Python has ended."""
        copy = pa.allocate_buffer(len(data))
        pa.FixedSizeBufferWriter(copy).write(data)
        return cls(name, copy, encoding if encoding and encoding != "utf-8" else "utf-8-sig")

    @property
    def gzipped(self) -> bool:
        # Not by name: Cloud Storage unzips an object whose Content-Encoding is gzip.
        return bytes(self.data[:2]) == b"\x1f\x8b"

    def binary(self) -> pa.NativeFile:
        return pa.input_stream(self.data, "gzip" if self.gzipped else None)

    def lines(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.binary(), self.codec, newline="")


def read_all(files: Mapping[str, str], options: PackOptions, *, alone: bool = True) -> Sheet:
    """Read lists, given as their locations by short name. Not `alone`, others will join them."""
    sheets, count = [], 0
    with closing(contents(files, options)) as loaded:
        for content in loaded:
            with _faults(content.name, options):
                sheets.append(_read(content, options))
            check_count(count := count + len(sheets[-1]))
    return Sheet.combine(lines.with_last_words(sheets, options) if alone else sheets)


def contents(files: Mapping[str, str], options: PackOptions) -> Generator[Content]:
    def load(name: str) -> Content:
        store, file_name = open_file(files[name], options.access)
        if inside := inside_archive(files[name], options.access):
            return Content.of(name, read_member(inside, options), options.encoding)
        if (status := store.stat(file_name)) is None:
            raise NotFound(f"There is no list file {files[name]}. Check the path.")
        if status.size > MAX_LIST_BYTES:
            raise ShardkitError(
                f"{files[name]} has {format_size(status.size)}, and one list file can have up to "
                f"{format_size(MAX_LIST_BYTES)}. Divide it, and give a glob of the parts."
            )
        return Content.of(name, store.read(file_name), options.encoding)

    return map_ahead(load, files, threads=4, budget=4)


def from_arrow(name: str, table: pa.Table) -> Sheet:
    columns: dict[str, Column] = {}
    for title, values in zip(table.column_names, table.columns, strict=True):
        if title in columns:
            raise ShardkitError(f"{name} has two columns named {title!r}. Rename one.")
        plain = _plain(values.type)
        try:
            values = values.cast(plain)
        except pa.ArrowException:  # older versions of Arrow cannot cast the text of Polars
            values = pa.chunked_array(
                [pa.array(c.to_pylist(), plain) for c in values.chunks], plain
            )
        columns[title] = Column(values, "typed")
    return Sheet.of(name, columns, np.arange(len(table)) + 1)


def json_table(rows: list[dict[str, Any]]) -> pa.Table:
    """Return a column of JSON text for every field that any row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({n: Column.of_objects((row.get(n) for row in rows), n).values for n in names})


def _plain(arrow: pa.DataType) -> pa.DataType:
    """Return the type with one kind of text in it. Arrow cannot filter the kind that Polars has."""
    if pa.types.is_dictionary(arrow):
        return _plain(arrow.value_type)
    if pa.types.is_large_list(arrow):
        return pa.large_list(_plain(arrow.value_type))
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, _plain(field.type)) for field in arrow])
    return TEXT if arrow in (pa.string(), pa.string_view()) else arrow


def _read(content: Content, options: PackOptions) -> Sheet:
    name = content.name
    if format_of(name) == "parquet":
        data = content.binary().read_buffer() if content.gzipped else content.data
        file = open_parquet(pa.BufferReader(data))
        check_count(file.metadata.num_rows)
        return from_arrow(name, file.read())
    utf8 = content.binary() if content.codec == "utf-8-sig" else None
    if format_of(name) != "json":
        table = delimited.read_table(name, content.lines, utf8, options)
        return lines.read_lines(name, content.lines(), options) if table is None else table
    if content.lines().read(1000).lstrip().startswith("["):
        return _from_objects(name, enumerate(_parse(name, 1, content.lines().read()), 1))
    first = _from_lines(name, islice(content.lines(), SAMPLE_ROWS))
    return (utf8 and _regular_json(name, utf8, first)) or _from_lines(name, content.lines())


def _regular_json(name: str, stream: Any, first: Sheet) -> Sheet | None:
    """Let Arrow read a file whose lines all have the first ones' fields and types. It is faster."""
    kinds = {title: column.narrowest(title)[0] for title, column in first.columns.items()}
    if not kinds or "json" in kinds.values():
        return None
    # Left to infer types, Arrow would turn text that looks like a date into a timestamp.
    schema = pa.schema({title: META_TYPES[kind] for title, kind in kinds.items()})
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    tables, stream = [], io.BufferedReader(stream)
    with suppress(pa.ArrowInvalid):
        while block := stream.read(4 << 20) + stream.readline():
            at_once = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            tables.append(pyarrow.json.read_json(pa.BufferReader(block), at_once, parsing))
            tables[-1].validate(full=True)  # the parser lets bytes through that are not UTF-8
            if len(tables[-1]) != block.count(b"\n") + (not block.endswith(b"\n")):
                return None  # blank lines would put the row numbers out
            check_count(sum(map(len, tables)))
        return from_arrow(name, pa.concat_tables(tables))
    return None


def _from_lines(name: str, text: Iterable[str]) -> Sheet:
    filled = ((n, line) for n, line in enumerate(text, 1) if not line.isspace())
    return _from_objects(name, ((n, _parse(name, n, line)) for n, line in filled))


def _from_objects(name: str, numbered: Iterator[tuple[int, Any]]) -> Sheet:
    tables, numbers = [], [np.zeros(0, np.int64)]
    while batch := dict(islice(numbered, delimited.BATCH_ROWS)):
        if odd := [number for number, row in batch.items() if not isinstance(row, dict)]:
            raise _not_json(name, odd[0], "it is not an object")
        tables.append(json_table([row for row in batch.values() if row]))
        numbers.append(np.array([number for number, row in batch.items() if row], np.int64))
        check_count(sum(map(len, numbers)))
    table = pa.concat_tables(tables, promote_options="default") if tables else pa.table({})
    columns = {title: Column(table[title], "json") for title in table.column_names}
    return Sheet.of(name, columns, np.concatenate(numbers))


def _parse(name: str, number: int, document: str) -> Any:
    try:
        return json.loads(document.rstrip())
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at").removesuffix(" starting")  # a position would follow
        raise _not_json(name, number + error.lineno - 1, fault) from None
    except (ValueError, RecursionError):
        raise _not_json(name, number, "it is too large or too deep") from None


def _not_json(name: str, row: int, fault: str) -> ShardkitError:
    return ShardkitError(
        f"Row {row} of {name} is not JSON Lines: {fault}. Give one object a line, as in "
        '{"path": "a.jpg", "label": "cat"}, or an array of them. For any other JSON, build a '
        "table in Python and give that to shardkit.pack."
    )


@contextmanager
def _faults(name: str, options: PackOptions) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            near = f" (near {error.object[max(error.start - 20, 0) : error.end + 5]!r})"
        raise ShardkitError(
            f"{name} is not {(options.encoding or 'utf-8').upper()} text{near}. Save it as UTF-8, "
            "or name its encoding: --encoding cp1252 or --encoding utf-16 for most Windows files."
        ) from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise ShardkitError(
            f"{name} is damaged, cut short or not what its extension says: "
            f"{str(error).strip().rstrip('.')}. Export or copy it again."
        ) from None
