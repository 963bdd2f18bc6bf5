"""A column as its list gave it, and the type that all of its values fit without loss."""

from __future__ import annotations

import datetime
import decimal
import json
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.format.keys import META_TYPES
from shardkit.sources.columns import slices

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]

TEXT = pa.large_string()
NO_TEXT = pa.scalar(None, TEXT)

# What spreadsheets, databases and pandas write in place of a value.
GAP = r"#(?:N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)|\\N|NaN|<NA>"
_POINT_ZERO = r"(?:[.,]0+)?(?:e\+0+)?"
YES, NO = rf"(?i:\+?1{_POINT_ZERO}|true|yes)", rf"(?i:(?:0|-1){_POINT_ZERO}|false|no)"

# Leading zeros, digits beyond a float's reach and ids such as 12e345 all mark text.
_INT = r"(?:0|-?[1-9][0-9]{0,18})"
_WHOLE = r"-?(?:0|[1-9][0-9]{0,14})"
FLOAT = (
    rf"(?:{_WHOLE}(?:[eE][-+][0-9]{{1,2}})?"
    rf"|(?:{_WHOLE}|-?)\.[0-9]{{1,20}}(?:[eE][-+]?[0-9]{{1,2}})?|(?i:nan|-?inf(?:inity)?))"
)
_JSON_FLOAT = rf"(?:{_WHOLE}|-?[0-9]+[.e][-+.e0-9]+|NaN|-?Infinity)"
# For each form of column, how a value of each kind is spelled. The narrowest kind comes first.
_SPELLINGS = {
    "text": {"int": _INT, "float": FLOAT, "bool": "(?i:true|false)"},
    "json": {
        "string": '".*',
        "int": _INT,
        "float": _JSON_FLOAT,
        "bool": "true|false",
        "list<string>": r'\[(?:"(?:[^"\\]|\\.)*",?)*\]',
        "list<int>": rf"\[(?:{_INT}(?:,{_INT})*)?\]",
        "list<float>": rf"\[(?:{_JSON_FLOAT}(?:,{_JSON_FLOAT})*)?\]",
    },
}


class Column(NamedTuple):
    """Values are `text` from CSV, `typed` by Arrow, or each one `json`, which holds any mix."""

    values: pa.ChunkedArray
    form: Literal["text", "typed", "json"]

    @classmethod
    def of_objects(cls, values: Iterable[Any], name: str) -> Column:
        try:
            texts = [None if value is None else to_json(value) for value in values]
        except (TypeError, ValueError, OverflowError) as error:
            raise ShardkitError(
                f"Column {name!r}: {str(error).rstrip('.')}. Columns hold text, numbers, and lists "
                "and dicts of those. Convert it, or leave it out with --meta-columns."
            ) from None
        return cls(pa.chunked_array([pa.array(texts, TEXT)]), "json")

    @property
    def empty(self) -> bool:
        return bool(self.values.null_count == len(self.values))

    def take(self, rows: Any) -> Column:
        values = self.values[rows] if isinstance(rows, slice) else self.values.take(rows)
        return Column(values, self.form)

    def objects(self) -> Iterable[Any]:
        for part in slices(self.values):
            if self.form == "json":
                yield from json.loads(f"[{','.join(part.fill_null('null').to_pylist())}]")
            else:
                yield from part.to_pylist()

    def as_json(self, name: str) -> Column:
        if self.form == "json":
            return self
        values = self.narrowest(name)[1] if self.form == "text" else self.values
        parts = (Column.of_objects(Column(p, "typed").objects(), name) for p in slices(values))
        return Column(pa.chunked_array([part.values.chunk(0) for part in parts], TEXT), "json")

    def as_text(self, name: str) -> pa.ChunkedArray:
        """Return each value as a person would type it; lists and dicts as JSON."""
        if self.form != "json" and _arrow_kind(self.values) in ("string", "int", "bool"):
            return self.values.cast(TEXT)
        values = self.as_json(name).values
        quoted = pc.starts_with(values, '"')
        return pc.if_else(quoted, _decode(pc.if_else(quoted, values, NO_TEXT), "string"), values)

    def as_kind(self, kind: str, name: str) -> pa.ChunkedArray | None:
        """Return the values as that kind of meta, or None if one of them would be lost."""
        values, arrow = self.values, META_TYPES[kind]
        if self.empty:
            return pa.chunked_array([pa.nulls(len(values), arrow)])
        if kind == "json":
            return self.as_json(name).values
        if self.form != "json" and _arrow_kind(values) == kind:
            return values.cast(arrow)
        if self.form == "typed":
            return self.as_json(name).as_kind(kind, name)
        pattern = _SPELLINGS[self.form].get(kind)
        # Most kinds fail on the first rows, which saves a pass over the others.
        if pattern and all(all_match(trimmed(part), pattern) for part in (values[:1000], values)):
            with suppress(pa.ArrowInvalid, OverflowError):  # 19 digits that pass 2**63
                simple = kind in _SPELLINGS["text"]
                return trimmed(values).cast(arrow) if simple else _decode(values, kind)
        return None

    def narrowest(self, name: str) -> tuple[str, pa.ChunkedArray]:
        """Return the narrowest kind of meta that holds every value, and the values as that kind."""
        if self.form == "typed":
            if kind := _arrow_kind(self.values):
                return kind, self.values.cast(META_TYPES[kind])
            return self.as_json(name).narrowest(name)
        for kind in _SPELLINGS[self.form]:
            if (values := self.as_kind(kind, name)) is not None:
                return kind, values
        return "string" if self.form == "text" else "json", self.values


def matches(values: Any, pattern: str) -> Any:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def all_match(values: Any, pattern: str) -> bool:
    return bool(pc.all(matches(values, pattern), min_count=0).as_py())


def distinct(*columns: Any) -> set[str]:
    return {value for column in columns for value in pc.unique(column).drop_null().to_pylist()}


def positions(wanted: Any, among: Any) -> Numbers:
    """Return where each value first occurs `among` the others, or -1."""
    return np.array(pc.index_in(wanted, among, skip_nulls=True).fill_null(-1).to_numpy(), np.int64)


def trimmed(values: Any) -> Any:
    """Return the values without outer white space, and null where nothing else is left."""
    values = pc.utf8_trim_whitespace(values)
    return pc.if_else(pc.equal(values, ""), NO_TEXT, values)


def whole(values: Any) -> Any:
    """Return 12.0 as 12. One gap in a column makes pandas write all its integers so."""
    return pc.replace_substring_regex(values, r"^(-?[0-9]+)\.0$", r"\1")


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


to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def _decode(values: Any, kind: str) -> pa.ChunkedArray:
    parts = (list(Column(part, "json").objects()) for part in slices(values))
    return pa.chunked_array([pa.array(part, META_TYPES[kind]) for part in parts], META_TYPES[kind])


def _arrow_kind(values: Any) -> str | None:
    """Return the kind that a cast reaches, which saves the way through JSON."""
    arrow, types = values.type, pa.types
    if types.is_list(arrow) or types.is_large_list(arrow) or types.is_fixed_size_list(arrow):
        items = pc.list_flatten(values)
        kind = f"list<{_arrow_kind(items)}>"
        return kind if kind in META_TYPES and len(items) and not items.null_count else None
    if types.is_string(arrow) or types.is_large_string(arrow):
        return "string"
    if types.is_integer(arrow) and arrow != pa.uint64():
        return "int"
    return "float" if types.is_floating(arrow) else "bool" if types.is_boolean(arrow) else None
