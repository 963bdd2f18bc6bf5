"""Several contents as one: what `mix` makes, and what a pack merges.

The parts are numbered one after another. Each reads its own piece of every window, and the pieces
are put together again. Their shares, if any, matter only to the order: see `loading/weights.py`.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.dataset.contents import Contents
from shardkit.dataset.views import Relabelled, digest_of, filled_table
from shardkit.errors import UsageError
from shardkit.format.keys import LABEL_SETS
from shardkit.loading.hashing import Numbers
from shardkit.loading.records import Reading, Rows, fork
from shardkit.loading.state import Identity
from shardkit.loading.weights import Shares


class Joined:
    """The records of several contents, one after another, with their classes joined by name."""

    def __init__(
        self, parts: Sequence[Contents], shares: Sequence[float] | None, prefixes: Sequence[str]
    ) -> None:
        self.classes = list(dict.fromkeys(chain.from_iterable(part.classes for part in parts)))
        self.multi_label = any(part.multi_label for part in parts)
        self.meta_types = _joined_types(parts)
        self._parts = [
            part
            if part.multi_label == self.multi_label
            and list(part.classes) == self.classes[: len(part.classes)]
            else Relabelled(part, self.classes, self.multi_label)
            for part in parts
        ]
        self._prefixes = list(prefixes)
        self._starts = [0, *accumulate(part.count for part in parts)]
        self.count = self._starts[-1]
        self.origins = [origin for part in parts for origin in part.origins]
        self.weights = self._joined_shares(shares)
        self.spans, commits = [], 0
        for part in parts:  # each keeps its own commits, so that the order mixes them evenly
            self.spans += [span._replace(commit=commits + span.commit) for span in part.spans]
            commits += 1 + max((span.commit for span in part.spans), default=0)
        names = {part.identity.split.partition(" ")[0] for part in parts}
        digest = digest_of([part.identity for part in parts], shares, self._prefixes)
        self.identity = Identity("mix", 1, f"{'+'.join(sorted(names))} (view {digest})")

    def _joined_shares(self, shares: Sequence[float] | None) -> Shares | None:
        """A part that is a weighted mix itself divides its share among its own sources."""
        parts = self._parts
        if shares is None and not any(part.weights for part in parts):
            return None
        bounds, divided = [0], []
        for part, share in zip(parts, shares or [part.count for part in parts], strict=True):
            own, start = part.weights or Shares([0, part.count], [1]), bounds[-1]
            bounds += [start + bound for bound in own.bounds[1:]]
            divided += (share * own.fractions()).tolist()
        return Shares(bounds, divided)

    def table(self, columns: Sequence[str]) -> pa.Table:
        tables = []
        for part, prefix in zip(self._parts, self._prefixes, strict=True):
            table = filled_table(part, columns, self.meta_types)
            if prefix and "key" in columns:
                before, between = (pa.scalar(text, pa.large_string()) for text in (prefix, ""))
                keys = pc.binary_join_element_wise(before, table["key"], between)
                table = table.set_column(columns.index("key"), "key", keys)
            tables.append(table)
        return pa.concat_tables(tables)

    def read(self, windows: Iterable[Numbers], reading: Reading) -> Generator[Rows]:
        def divide(window: Numbers) -> list[Numbers]:
            cuts = pairwise(window.searchsorted(self._starts))
            return [window[a:b] - start for (a, b), start in zip(cuts, self._starts, strict=False)]

        asked = fork(map(divide, windows), len(self._parts))
        with ExitStack() as stack:
            reads = [
                stack.enter_context(closing(self._read_part(number, its, reading)))
                for number, its in enumerate(asked)
            ]
            while (pieces := [next(read, None) for read in reads]) and None not in pieces:
                if reading.stopped.is_set():
                    return
                yield Rows.joined(list(chain.from_iterable(filter(None, pieces))))
                del pieces  # or it would stay while the next window is read

    def _read_part(
        self, number: int, windows: Iterator[list[Numbers]], reading: Reading
    ) -> Generator[list[Rows]]:
        """Yield one part's rows of each window, or an empty list.

        Its stream of reads ends at a window that has none of it. Otherwise, looking ahead for
        more to fetch, it would run through the rest of the epoch.
        """
        shares = self.weights or Shares(self._starts, np.diff(self._starts).tolist())
        first, stop = np.searchsorted(shares.bounds[:-1], self._starts[number : number + 2])
        share = max(shares.fractions()[first:stop].sum(), 0.5 / len(self._parts))
        # The parts take turns, and only one fetches at a time. So each gets twice its share.
        reading = replace(reading, ahead=1 + int(reading.ahead * min(1, 2 * share)))
        for has_some, run in groupby((its[number] for its in windows), lambda own: len(own) > 0):
            if has_some:
                with closing(self._parts[number].read(run, reading)) as reads:
                    for rows in reads:
                        yield [self._prefixed(number, rows)]
                        del rows
            else:
                yield from ([] for _ in run)

    def _prefixed(self, part: int, rows: Rows) -> Rows:
        prefix = self._prefixes[part]
        return replace(rows, keys=[prefix + key for key in rows.keys]) if prefix else rows

    def one(self, number: int) -> Rows:
        part = bisect_right(self._starts, number) - 1
        return self._prefixed(part, self._parts[part].one(number - self._starts[part]))

    def numbers_of(self, key: str) -> list[int]:
        return [
            start + number
            for part, prefix, start in zip(self._parts, self._prefixes, self._starts, strict=False)
            if key.startswith(prefix)
            for number in part.numbers_of(key.removeprefix(prefix))
        ]


def _joined_types(parts: Sequence[Contents]) -> dict[str, str]:
    first: dict[str, tuple[int, str]] = {}
    for number, part in enumerate(parts, 1):
        for name, kind in part.meta_types.items():
            what = "the record's classes" if part.multi_label and name == LABEL_SETS else kind
            if (seen := first.setdefault(name, (number, what)))[1] != what:
                raise UsageError(
                    f"The meta column {name} is {seen[1]} in source {seen[0]} and {what} in source "
                    f"{number}. Pack one of them again without it, using --meta-columns."
                )
    return {name: parts[number - 1].meta_types[name] for name, (number, _) in first.items()}
