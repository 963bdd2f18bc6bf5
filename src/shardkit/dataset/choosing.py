"""Which records `select` and `fold` mean, and what `weights` gives each. No image is read.

A choice by chance comes from hashes of keys, so it is the same on every machine and in a repack.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.dataset.contents import Contents, schema_of, shown_names, shown_table, with_sizes
from shardkit.dataset.views import SETS_COLUMN, Relabelled, Selected, Weighted
from shardkit.errors import UsageError
from shardkit.loading.hashing import Numbers, derive, fractions
from shardkit.sources.columns import flags, hashes
from shardkit.text import counted, some

_ROW = "/row"


def select(
    contents: Contents, which: Any, classes: Any, share: Any, seed: int, renumber: bool
) -> Contents:
    """Apply each of the arguments of `Split.select` in turn."""
    if which is None and classes is None and share is None and not renumber:
        raise UsageError("select needs a mask, positions, keys, an expression, classes or a share.")
    if which is not None:
        contents = Selected(contents, _numbers(contents, which))
    if classes is not None:
        if isinstance(classes, set | frozenset):  # each rank would number them its own way
            classes = sorted(classes, key=str)
        classes = list(dict.fromkeys([classes] if isinstance(classes, str) else classes))
        contents = Selected(contents, of_classes(contents, classes))
    if share is not None:
        contents = Selected(contents, sample(contents, share, seed))
    if renumber:
        if classes is None:
            classes = [contents.classes[n] for n in np.unique(_label_pairs(contents)[1])]
        contents = Relabelled(contents, classes, contents.multi_label)
    return contents


def _numbers(contents: Contents, which: Any) -> Numbers:
    if isinstance(which, pc.Expression):
        return _matching(contents, which)
    values, count = _arrow(which), contents.count
    if pa.types.is_boolean(values.type):
        if len(values) != count:
            raise UsageError(
                f"The mask has {counted(len(values), 'value')}, for {counted(count, 'record')}. "
                "Make it from the table() of the same split."
            )
        _refuse_reordered(which, "mask")
        return np.flatnonzero(flags(values))
    if not len(values):
        return np.zeros(0, np.int64)
    if pa.types.is_integer(values.type) and not values.null_count:
        numbers = values.to_numpy()
        if len(outside := numbers[(numbers < -count) | (numbers >= count)]):
            raise UsageError(f"There are {count:,} records, and none at {some(outside)}.")
        if len(numbers) == count > 2 and numbers.min() >= 0 and numbers.max() <= 1:
            raise UsageError(
                "A 0 or 1 for each record could be a mask or positions. Give True and False."
            )
        return _distinct(numbers, count)
    if values.type in (pa.string(), pa.large_string(), pa.string_view()):
        return _rows_of_keys(contents.table(["key"])["key"], values.cast(pa.large_string()))
    raise _no_choice(f"values of type {values.type}{' with gaps' * bool(values.null_count)}")


def _refuse_reordered(values: Any, what: str) -> None:
    """Refuse a column of a DataFrame that was sorted or shuffled: pandas would go by its index."""
    index = getattr(values, "index", None)
    if getattr(index, "is_monotonic_increasing", True):
        return
    if np.array_equal(np.sort(np.asarray(index)), np.arange(len(values))):
        raise UsageError(
            f"The rows of the {what} are not in the order of their index, so they would fall to "
            "other records. Call .sort_index() on it, or .to_numpy() if this order is right."
        )


def _rows_of_keys(keys: pa.ChunkedArray, wanted: pa.ChunkedArray) -> Numbers:
    rows = pc.is_in(keys, wanted.combine_chunks())
    unknown = wanted.filter(pc.invert(pc.is_in(wanted, keys.filter(rows).combine_chunks())))
    if len(unknown):
        raise UsageError(
            f"No record has {counted(len(unknown), 'of these keys', 'of these keys')}: "
            f"{some(unknown[:4].to_pylist())}. Keys are as in table(), such as "
            f"{some(keys[:1].to_pylist())}. To choose by class, pass classes=."
        )
    return np.flatnonzero(flags(rows))


def _arrow(which: Any) -> pa.ChunkedArray:
    if isinstance(which, str | bytes) or not isinstance(which, Iterable):
        raise _no_choice(f"{which!r:.60}")
    try:
        if hasattr(which, "__arrow_c_stream__"):
            values = pa.chunked_array(which)
        else:
            plain = np.asarray(which) if hasattr(which, "__array__") else list(which)
            values = pa.chunked_array([which if isinstance(which, pa.Array) else pa.array(plain)])
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise _no_choice(f"this {type(which).__name__} ({error})") from None
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def _no_choice(what: str) -> UsageError:
    return UsageError(
        f"select takes a mask, a list of positions or of keys, or a pyarrow expression; not {what}."
    )


def _distinct(numbers: NDArray[Any], count: int) -> Numbers:
    chosen = np.zeros(count, bool)
    chosen[numbers] = True
    return np.flatnonzero(chosen)


def _matching(contents: Contents, expression: pc.Expression) -> Numbers:
    from pyarrow import dataset

    def fault(table: pa.Table) -> str | None:
        try:
            dataset.dataset(table).scanner(filter=expression)
        except (pa.ArrowException, TypeError) as error:
            return str(error).splitlines()[0].partition(" in key: ")[0]
        return None

    names = shown_names(contents.meta_types)
    schema = schema_of([*names.values()], contents.meta_types)
    empty = with_sizes(schema.empty_table()).rename_columns([*names])
    if why := fault(empty):
        raise UsageError(
            f"The expression {expression} does not fit the table: {why}. Its columns are "
            f"{some(names, 20)}. `label` is a number; to choose by name, pass classes=."
        )
    # An expression does not tell its columns, but it fails without one of them.
    needed = [name for name in names if fault(empty.drop_columns(name))] or ["label"]
    table = shown_table(contents, needed).append_column(_ROW, pa.array(np.arange(contents.count)))
    found = dataset.dataset(table).to_table([_ROW], filter=expression, use_threads=False)
    return _distinct(found[_ROW].to_numpy(), contents.count)


# Classes


def of_classes(contents: Contents, names: Sequence[str]) -> Numbers:
    """Return the records that have any of these classes."""
    position = {name: number for number, name in enumerate(contents.classes)}
    for name in names:
        if name not in position:
            close = difflib.get_close_matches(str(name), position, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"There are: {some(position, 9)}."
            raise UsageError(f"No class is named {name!r}. {hint}")
    owners, labels = _label_pairs(contents)
    return _distinct(owners[np.isin(labels, [position[name] for name in names])], contents.count)


def _label_pairs(contents: Contents) -> tuple[Numbers, Numbers]:
    """Return the record and the class of every label."""
    if contents.multi_label:
        sets = contents.table([SETS_COLUMN])[SETS_COLUMN].combine_chunks()
        return pc.list_parent_indices(sets).to_numpy(), sets.flatten().to_numpy()
    labels = contents.table(["label"])["label"].to_numpy()
    return np.flatnonzero(labels >= 0), labels[labels >= 0]


def _strata(contents: Contents) -> Numbers:
    """Return each record's rarest class. Records without any form one more class."""
    owners, labels = _label_pairs(contents)
    by_rarity = np.bincount(labels, minlength=len(contents.classes)).argsort(kind="stable")
    rarest = np.full(contents.count, len(by_rarity))
    np.minimum.at(rarest, owners, by_rarity.argsort()[labels])
    strata: Numbers = np.append(by_rarity, len(by_rarity))[rarest]
    return strata


def sample(contents: Contents, share: Any, seed: int, splits: Numbers | int = 0) -> Numbers:
    """Take the same share of each split's classes. A smaller share is part of a larger one."""
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
        raise UsageError(f"share must be above 0 and at most 1, as in 0.1; not {share!r}.")
    strata = _strata(contents) + splits * (len(contents.classes) + 1)
    order = np.lexsort((hashes(contents.table(["key"])["key"], derive(seed, "share")), strata))
    strata, sizes = strata[order], np.bincount(strata)
    places = np.arange(len(order)) - (sizes.cumsum() - sizes)[strata]
    depth = (places + fractions(strata, derive(seed, "class"))) / sizes[strata]
    return np.sort(order[depth.argsort(kind="stable")[: round(float(share) * len(order))]])


# Folds


def fold(contents: Contents, number: int, of: int, seed: int) -> tuple[Contents, Contents]:
    held = _folds(contents, of, seed) == number
    return Selected(contents, np.flatnonzero(~held)), Selected(contents, np.flatnonzero(held))


def _folds(contents: Contents, count: int, seed: int) -> Numbers:
    """Return each record's fold.

    Groups go first, the largest first, each to the fold that has the least of its classes. The
    records without a group then level every class out.
    """
    table, strata = contents.table(["key", "group"]), _strata(contents)
    names = pc.coalesce(table["group"], table["key"])  # a key that a mix has twice stays together
    noise = hashes(names, derive(seed, "fold"))
    _, units, sizes = np.unique(noise, return_inverse=True, return_counts=True)
    if len(sizes) < count:
        what = "group" if table["group"].null_count < len(table) else "record"
        raise UsageError(f"{counted(len(sizes), what)} cannot fill {count} folds. Lower `of`.")
    result, totals = np.empty(len(units), np.int64), np.bincount(strata)
    held = np.zeros((len(totals), count), np.int64)  # by class and fold
    filled = np.zeros(count, np.int64)

    grouped = np.flatnonzero(sizes[units] > 1)
    grouped = grouped[np.lexsort((units[grouped], -sizes[units[grouped]]))]
    for members in _runs(grouped, units):
        its = strata[members]
        crowding = (held[its] / totals[its, None]).sum(axis=0)
        result[members] = best = np.lexsort((filled, crowding))[0]
        np.add.at(held[:, best], its, 1)
        filled[best] += len(members)

    single = np.flatnonzero(sizes[units] == 1)
    for members in _runs(single[np.lexsort((units[single], strata[single]))], strata):
        added = _levelled(held[strata[members[0]]], len(members), filled)
        result[members] = np.repeat(np.arange(count), added)
        filled += added
    return result


def _runs(numbers: Numbers, values: Numbers) -> Sequence[Numbers]:
    """Cut `numbers` wherever their value changes."""
    return np.split(numbers, np.flatnonzero(np.diff(values[numbers], prepend=-1)))[1:]


def _levelled(held: Numbers, more: int, filled: Numbers) -> Numbers:
    """Return how many of `more` each fold gets, so that they end as even as they can."""
    level = ((np.sort(held).cumsum() + more) // np.arange(1, len(held) + 1)).min()
    added: Numbers = np.maximum(level - held, 0)
    added[np.lexsort((filled + added, held + added))[: more - added.sum()]] += 1
    return added


# Weights


def weighted(contents: Contents, weights: Any) -> Weighted:
    if contents.weights:
        raise UsageError(
            "This mix has weights already. Give weights to mix() or to the loader, not to both."
        )
    if not isinstance(weights, str):
        values = checked_weights(weights, contents.count, "record")
        _refuse_reordered(weights, "weights")
        return Weighted(contents, values, values)
    if weights != "balanced":
        raise UsageError(f'weights is "balanced" or a number for each record, not {weights!r}.')
    strata = _strata(contents)
    if np.all(strata == len(contents.classes)):
        raise UsageError('weights="balanced" needs labels, and these records have none.')
    return Weighted(contents, 1 / np.bincount(strata)[strata], strata)


def checked_weights(weights: Any, count: int, noun: str) -> NDArray[np.float64]:
    try:
        values = np.asarray(weights).astype(np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"weights must be numbers, not {weights!r:.60}.") from None
    if values.shape != (count,):
        raise UsageError(
            f"weights has the shape {values.shape}, for {counted(count, noun)}. Give one "
            f"number for each {noun}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise UsageError(f"weights[{bad[0]}] is {values[bad[0]]}. Give numbers from 0 up.")
    if not values.any():
        raise UsageError(f"No {noun} has a weight above 0, so there is nothing to draw.")
    scaled: NDArray[np.float64] = values / values.max()
    return scaled
