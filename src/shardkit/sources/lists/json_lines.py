"""Reading JSON Lines. Arrow takes regular files; Python's json takes the rest and names faults."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from shardkit.errors import ShardkitError
from shardkit.format.meta import ARROW_TYPES
from shardkit.sources.base import check_count
from shardkit.sources.lists.cells import TEXT, Column, encode, infer
from shardkit.sources.lists.content import Content
from shardkit.sources.lists.header import SAMPLE_ROWS
from shardkit.sources.lists.sheet import Sheet

_BATCH_LINES = 16_384
_BLOCK_BYTES = 4 << 20


def sample_json(content: Content) -> Sheet:
    return _read_any(content.name, islice(io.StringIO(content.head(), None), SAMPLE_ROWS))


def read_json(content: Content) -> Sheet:
    sheet = _read_regular(content) if content.utf8 else None
    return _read_any(content.name, content.text()) if sheet is None else sheet


def _read_regular(content: Content) -> Sheet | None:
    """Return None unless every line is one object, with the first lines' fields and types."""
    kinds = {name: infer(column, name)[0] for name, column in sample_json(content).columns.items()}
    if not kinds or "json" in kinds.values():
        return None
    # Left to infer types, Arrow would turn text that looks like a date into a timestamp.
    schema = pa.schema({name: ARROW_TYPES[kind] for name, kind in kinds.items()})
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    stream = io.BufferedReader(content.binary())
    tables, count = [], 0
    with suppress(pa.ArrowInvalid):
        while block := stream.read(_BLOCK_BYTES) + stream.readline():
            whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            table = pyarrow.json.read_json(pa.BufferReader(block), whole, parsing)
            table.validate(full=True)  # the parser lets bytes through that are not UTF-8
            if len(table) != block.count(b"\n") + (not block.endswith(b"\n")):
                return None  # blank lines would put the row numbers out
            tables.append(table)
            check_count(count := count + len(table))
        table = pa.concat_tables(tables)
        columns = {name: Column(table[name], "typed") for name in kinds}
        return Sheet.of_file(content.name, columns, np.arange(count) + 1)
    return None


def json_table(rows: list[dict[str, Any]]) -> pa.Table:
    """Return a column of JSON text for every field that any row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: encode([row.get(name) for row in rows], name) for name in names})


def _read_any(name: str, lines: Iterable[str]) -> Sheet:
    objects = _objects(name, lines)
    tables, numbers, count = [], [np.zeros(0, np.int64)], 0
    while batch := dict(islice(objects, _BATCH_LINES)):
        tables.append(json_table(list(batch.values())))
        numbers.append(np.fromiter(batch, np.int64))
        check_count(count := count + len(batch))
    table = pa.concat_tables(tables, promote_options="default") if tables else pa.table({})
    columns = {field: Column(table[field].cast(TEXT), "json") for field in table.column_names}
    return Sheet.of_file(name, columns, np.concatenate(numbers))


def _objects(name: str, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            row = json.loads(line)
            fault = "" if isinstance(row, dict) else "it is not an object"
        except (ValueError, RecursionError) as error:
            fault = getattr(error, "msg", "it is too large or too deep")
            fault = fault.removesuffix(" at").removesuffix(" starting")  # a position would follow
        if fault:
            array = line.lstrip().startswith("[")
            raise ShardkitError(
                f"Row {number} of {name} is not JSON Lines: {fault}. Give one object a line, as in "
                '{"path": "a.jpg", "label": "cat"}.'
                + (" `jq -c '.[]'` converts a JSON array." if array else "")
            )
        if row:
            yield number, row
