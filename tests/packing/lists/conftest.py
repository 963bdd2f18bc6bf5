import pytest

from shardkit.options import PackOptions
from shardkit.sources.lists.source import ListSource
from tests.support.sources import write_tree


@pytest.fixture
def images(source):
    write_tree(source, dict.fromkeys(["cat/1.jpg", "cat/2.jpg", "dog/3.jpg"], b"12345"))
    return source


@pytest.fixture
def inventory():
    """Run a source's steps as an engine does."""

    def run(*files, known_meta=None, **options):
        lists = ListSource([str(file) for file in files], PackOptions(**options))
        listings = [lists.list_part(part) for part in lists.parts(2)]
        found = lists.inventory(reversed(listings), known_meta or {})
        found.rows = {row.pop("key"): row for row in found.table.to_pylist()}
        found.column = lambda name: {key: row.get(name) for key, row in found.rows.items()}
        found.root = lists.root
        return found

    return run


@pytest.fixture
def read(images, inventory):
    """Save a list beside the three images and take its inventory."""

    def run(content, name="list.csv", **options):
        write_tree(images, {name: content.encode() if isinstance(content, str) else content})
        return inventory(images / name, **options)

    return run
