"""Short ways to fill and list a store, and faults at its primitives."""

import threading
from contextlib import contextmanager

from shardkit.errors import StorageError
from shardkit.storage import Store

WRITES = ("put", "writer", "rename", "remove")
READS = ("stat", "entries", "read_versioned", "range_reader", "open")

ODD_NAMES = [
    "a b+c.jpg",
    "100%25.jpg",
    "what?x=1&y#z.jpg",
    "star*[1].jpg",
    "..jpg",
    "猫/🐈.jpg",
    "back\\xe9.jpg",
    'quote"\ttab.jpg',
]


def write(store, name, data):
    with store.writer(name) as send:
        send(data)


def listed(store, folder="", parts=3):
    """Return the listing's rows by name, and check that none came twice."""
    rows = [
        row
        for part in store.scan_parts(folder, parts)
        for batch in store.scan(part)
        for row in batch.to_pylist()
    ]
    by_name = {row["name"]: row for row in rows}
    assert len(by_name) == len(rows)
    return by_name


class Killed(BaseException):
    pass


class Faults:
    """Strikes at the primitive number `step` of all stores of a `kind`, counting from 0.

    "killed":      after that write, and from then on every write fails, so no clean-up can run
    "write fails": instead of that write
    "reply lost":  after that write
    "read fails":  instead of that read

    With `copying`, a rename is a copy and then a removal, as on a server that cannot move.
    """

    def __init__(self, patch, kind, mode, step, *, copying=False):
        self.mode, self.left, self.struck = mode, step, False
        self._counting = threading.Lock()
        patch.setattr(kind, "_for_each", Store._for_each)  # one at a time, so a step is repeatable
        for name in READS if mode == "read fails" else WRITES:
            patch.setattr(kind, name, self._wrapped(name, getattr(kind, name)))
        if copying:
            patch.setattr(kind, "rename", _copy_and_remove)

    def _wrapped(self, name, real):
        def call(*arguments, **options):
            with self._operation():
                return real(*arguments, **options)

        @contextmanager
        def writer(*arguments):
            with self._operation(), real(*arguments) as write:
                yield write

        return writer if name == "writer" else call

    @contextmanager
    def _operation(self):
        if self.struck and self.mode == "killed":
            raise Killed
        with self._counting:
            self.left -= 1
            ours = self.left == -1
        if ours and self.mode in ("write fails", "read fails"):
            self._strike()
        yield
        if ours:
            self._strike()

    def _strike(self):
        self.struck = True
        raise Killed if self.mode == "killed" else StorageError("injected")


def _copy_and_remove(store, source, target, *, overwrite):
    data = store.read(source)
    token = store.read_versioned(target)[1] if overwrite and store.stat(target) else None
    store.put(target, data, token)
    store.remove(source)
