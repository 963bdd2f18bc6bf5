"""A column of a list, and the type that all of its values fit without loss."""

from __future__ import annotations

import datetime
import decimal
import json
import os
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError
from shardkit.format.meta import ARROW_TYPES
from shardkit.sources.columns import slices

TEXT = pa.large_string()
NO_TEXT = pa.scalar(None, TEXT)

# Leading zeros, digits beyond a float's reach and ids such as 12e345 all mark text.
_INT = r"(?:0|-?[1-9][0-9]{0,18})"
_WHOLE = r"-?(?:0|[1-9][0-9]{0,14})"
_FLOAT = (
    rf"(?:{_WHOLE}(?:[eE][-+][0-9]{{1,2}})?"
    rf"|(?:{_WHOLE}|-?)\.[0-9]{{1,20}}(?:[eE][-+]?[0-9]{{1,2}})?|(?i:nan|-?inf(?:inity)?))"
)
TEXT_PATTERNS = {"int": _INT, "float": _FLOAT, "bool": "(?i:true|false)"}

_JSON_FLOAT = rf"(?:{_WHOLE}|-?[0-9]+[.e][-+.e0-9]+|NaN|-?Infinity)"
_JSON_PATTERNS = {
    "string": '".*',
    "int": _INT,
    "float": _JSON_FLOAT,
    "bool": "true|false",
    "list<string>": r'\[(?:"(?:[^"\\]|\\.)*",?)*\]',
    "list<int>": rf"\[(?:{_INT}(?:,{_INT})*)?\]",
    "list<float>": rf"\[(?:{_JSON_FLOAT}(?:,{_JSON_FLOAT})*)?\]",
}


class Column(NamedTuple):
    """Values as a file gave them: `text` from CSV, `typed` by Arrow, or each one as `json`."""

    values: pa.ChunkedArray
    form: Literal["text", "typed", "json"]

    @property
    def empty(self) -> bool:
        return bool(self.values.null_count == len(self.values))


def matches(values: Any, pattern: str) -> Any:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def trimmed(values: Any) -> Any:
    """Return the values without outer white space, and null where nothing else is left."""
    values = pc.utf8_trim_whitespace(values)
    return pc.if_else(pc.equal(values, ""), NO_TEXT, values)


def joined(*parts: Any) -> Any:
    """Concatenate text columns and constants, row by row."""
    texts = [pa.scalar(p, TEXT) if isinstance(p, str) else p.cast(TEXT) for p in (*parts, "")]
    return pc.binary_join_element_wise(*texts)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy
        return value.tolist()
    if hasattr(value, "_asdict"):  # beam.Row
        return value._asdict()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID | os.PathLike):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored")


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def encode(values: Iterable[Any], name: str) -> pa.Array:
    """Return Python or Arrow values as JSON text, which holds any mix of types."""
    try:
        # Arrow holds times that Python cannot, so its values are converted in here.
        items = values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else values
        return pa.array([None if value is None else _encode(value) for value in items], TEXT)
    except (TypeError, ValueError, OverflowError) as error:
        raise ShardkitError(
            f"Column {name!r}: {str(error).rstrip('.')}. Columns hold text, numbers, and lists and "
            "dicts of those. Convert it, or leave it out with --meta-columns."
        ) from None


def _decode(values: Any, kind: str) -> pa.ChunkedArray:
    arrow = ARROW_TYPES[kind]
    batches = (",".join(part.fill_null("null").to_pylist()) for part in slices(values))
    return pa.chunked_array([pa.array(json.loads(f"[{text}]"), arrow) for text in batches], arrow)


def _as_json(column: Column, name: str) -> Column:
    if column.form == "json":
        return column
    values = infer(column, name)[1] if column.form == "text" else column.values
    chunks = [encode(part, name) for part in slices(values)]
    return Column(pa.chunked_array(chunks, TEXT), "json")


def _arrow_kind(values: Any) -> str | None:
    """Return the kind that a cast reaches, which saves the way through JSON."""
    arrow, types = values.type, pa.types
    if types.is_list(arrow) or types.is_large_list(arrow) or types.is_fixed_size_list(arrow):
        items = pc.list_flatten(values)
        kind = f"list<{_arrow_kind(items)}>"
        return kind if kind in ARROW_TYPES and len(items) and not items.null_count else None
    if types.is_string(arrow) or types.is_large_string(arrow):
        return "string"
    if types.is_integer(arrow) and arrow != pa.uint64():
        return "int"
    return "float" if types.is_floating(arrow) else "bool" if types.is_boolean(arrow) else None


def convert(column: Column, kind: str, name: str) -> pa.ChunkedArray | None:
    """Return the column as that kind of meta, or None if a value would be lost."""
    values, arrow = column.values, ARROW_TYPES[kind]
    if column.empty:
        return pa.chunked_array([pa.nulls(len(values), arrow)])
    if kind == "json":
        return _as_json(column, name).values
    if column.form == "typed":
        if _arrow_kind(values) == kind:
            return values.cast(arrow)
        return convert(_as_json(column, name), kind, name)
    if column.form == "text" and kind == "string":
        return values
    pattern = (TEXT_PATTERNS if column.form == "text" else _JSON_PATTERNS).get(kind)
    if pattern is None:
        return None
    for sample in (values[:1000], values):  # most kinds fail on the first rows
        if not pc.all(matches(trimmed(sample), pattern), min_count=0).as_py():
            return None
    with suppress(pa.ArrowInvalid, OverflowError):  # 19 digits that pass 2**63
        return trimmed(values).cast(arrow) if kind in TEXT_PATTERNS else _decode(values, kind)
    return None


def infer(column: Column, name: str) -> tuple[str, pa.ChunkedArray]:
    """Return the narrowest kind of meta that holds every value, and the values as that kind."""
    if column.form == "typed":
        if exact := _arrow_kind(column.values):
            return exact, column.values.cast(ARROW_TYPES[exact])
        column = _as_json(column, name)
    text = column.form == "text"
    for kind in TEXT_PATTERNS if text else _JSON_PATTERNS:
        if (values := convert(column, kind, name)) is not None:
            return kind, values
    return "string" if text else "json", column.values


def as_text(column: Column, name: str) -> pa.ChunkedArray:
    """Return each value as a person would type it; lists and dicts as JSON."""
    if column.form == "text":
        return column.values
    if column.form == "typed" and _arrow_kind(column.values) in ("string", "int", "bool"):
        return column.values.cast(TEXT)
    values = _as_json(column, name).values
    quoted = pc.starts_with(values, '"')
    return pc.if_else(quoted, _decode(pc.if_else(quoted, values, NO_TEXT), "string"), values)


def concatenate(pieces: Sequence[Column | int], name: str) -> Column:
    """Join one column's pieces from several files. A number stands for that many nulls."""
    pieces = [len(p.values) if isinstance(p, Column) and p.empty else p for p in pieces]
    if len({(p.form, p.values.type) for p in pieces if isinstance(p, Column)}) > 1:
        pieces = [_as_json(p, name) if isinstance(p, Column) else p for p in pieces]
    nothing = Column(pa.chunked_array([], TEXT), "text")
    model = next((p for p in pieces if isinstance(p, Column)), nothing)
    chunks = []
    for piece in pieces:
        if isinstance(piece, Column):
            chunks += piece.values.chunks
        else:
            chunks.append(pa.nulls(piece, model.values.type))
    return Column(pa.chunked_array(chunks, model.values.type), model.form)
