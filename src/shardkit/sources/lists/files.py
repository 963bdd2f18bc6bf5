"""Reading list files of any format, from disk or a bucket, into one sheet."""

from __future__ import annotations

import io
import zlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardkit.errors import NotFound, ShardkitError
from shardkit.format.parquet import open_parquet
from shardkit.options import PackOptions
from shardkit.sources.base import check_count
from shardkit.sources.lists.cells import Column
from shardkit.sources.lists.content import HEAD_BYTES, Content
from shardkit.sources.lists.delimited import read_delimited, sample_sheet
from shardkit.sources.lists.formats import format_of
from shardkit.sources.lists.header import SAMPLE_ROWS, find_shape
from shardkit.sources.lists.json_lines import read_json, sample_json
from shardkit.sources.lists.line_splits import with_splits
from shardkit.sources.lists.lines import read_lines
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import open_file
from shardkit.storage.threads import map_ahead
from shardkit.text import format_size

MAX_LIST_BYTES = 20 * 10**9  # of one file, which is held in memory while it is parsed


def read_start(name: str, location: str, options: PackOptions) -> Sheet:
    """Return the first rows of one list, at a cost that does not grow with its size."""
    store, file_name = open_file(location, options.access)
    status = store.stat(file_name)
    if status is None:
        raise NotFound(f"There is no list file {location}. Check the path.")
    _check_size(location, status.size)
    with _faults(name, options):
        if name.lower().endswith(".parquet"):
            with store.open(file_name) as file:
                return _read_parquet(name, file, whole=False)
        if format_of(name) == "parquet" or status.size <= HEAD_BYTES:
            data = store.read(file_name)
        else:
            data = store.range_reader(file_name)(0, HEAD_BYTES)
        content = Content.of(name, data, options.encoding)
        return with_splits([_read(content, options, whole=False)])[0]


def read_all(files: Mapping[str, str], options: PackOptions) -> Sheet:
    """Return every row of these lists, which are given as their locations by short name."""
    sheets, count = [], 0
    with closing(contents(files, options)) as loaded:
        for content in loaded:
            with _faults(content.name, options):
                sheets.append(_read(content, options, whole=True))
            check_count(count := count + len(sheets[-1]))
    return Sheet.combine(with_splits(sheets))


def contents(files: Mapping[str, str], options: PackOptions) -> Generator[Content]:
    def load(name: str) -> Content:
        store, file_name = open_file(files[name], options.access)
        if status := store.stat(file_name):
            _check_size(files[name], status.size)
        return Content.of(name, store.read(file_name), options.encoding)

    return map_ahead(load, files, threads=4, budget=4)


def _check_size(location: str, size: int) -> None:
    if size > MAX_LIST_BYTES:
        raise ShardkitError(
            f"{location} has {format_size(size)}, and one list file can have up to "
            f"{format_size(MAX_LIST_BYTES)}. Divide it, and give a glob of the parts."
        )


def _read(content: Content, options: PackOptions, *, whole: bool) -> Sheet:
    kind = format_of(content.name)
    if kind == "parquet":
        data = content.binary().read_buffer() if content.gzipped else content.data
        return _read_parquet(content.name, pa.BufferReader(data), whole=whole)
    if kind == "json":
        return read_json(content) if whole else sample_json(content)
    head = content.head()
    shape = find_shape(head, "," if kind == "csv" else "\t", options)
    if kind == "text" and not shape.is_table:
        return read_lines(content.name, content.text() if whole else io.StringIO(head, None))
    return read_delimited(content, shape) if whole else sample_sheet(content.name, shape)


def _read_parquet(name: str, source: Any, *, whole: bool) -> Sheet:
    file = open_parquet(source)
    check_count(file.metadata.num_rows)
    if whole:
        table = file.read()
    else:
        first = islice(file.iter_batches(SAMPLE_ROWS, use_threads=False), 1)
        table = pa.Table.from_batches(list(first), file.schema_arrow)
    columns: dict[str, Column] = {}
    for field, values in zip(table.schema, table.columns, strict=True):
        if field.name in columns:
            raise ShardkitError(f"{name} has two columns named {field.name!r}. Rename one.")
        plain = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if plain in (pa.string(), pa.string_view()):
            plain = pa.large_string()
        columns[field.name] = Column(values if plain == field.type else values.cast(plain), "typed")
    return Sheet.of_file(name, columns, np.arange(len(table)) + 1)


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
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, zlib.error) as error:
        raise ShardkitError(
            f"{name} is damaged, cut short or not what its extension says: "
            f"{str(error).strip().rstrip('.')}. Export or copy it again."
        ) from None
