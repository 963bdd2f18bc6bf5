"""Before and after, the PyTorch examples of docs/moving.md give the same shapes and labels."""

import pytest

from tests.support.manual import blocks, run, section
from tests.support.sources import class_names, write_tree


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tree(tmp_path / "photos", class_names(48, ["cat"] * 3 + ["dog"] * 2 + ["owl"]))


def epochs(heading):
    """Run a section, and return the shapes and the labels that each of its loaders gives."""
    scope, found = {}, []
    for language, code in blocks(section("moving.md", heading)):
        if language == "sh":
            run(language, code, ".")
        else:
            exec(code, scope)
            pairs = list(scope["batches"])
            labels = sorted(label for _, labels in pairs for label in labels.tolist())
            found.append(({(images.shape, images.dtype) for images, _ in pairs}, labels))
    return found


def test_from_image_folder(photos):
    before, after, faster = epochs("From ImageFolder")
    assert before == after == faster and before[1] == [0] * 24 + [1] * 16 + [2] * 8
