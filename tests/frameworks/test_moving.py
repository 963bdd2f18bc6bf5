"""Before and after, the PyTorch examples of docs/moving.md give the same shapes and labels."""

import webdataset

from tests.support.manual import epochs_of_section
from tests.support.sources import class_names, write_tree


def test_from_image_folder_and_from_webdataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = write_tree(tmp_path / "photos", class_names(48, ["cat"] * 3 + ["dog"] * 2 + ["owl"]))
    labels = [["cat", "dog", "owl"].index(name[:3]) for name in photos]
    with webdataset.ShardWriter("part-%03d.tar", maxcount=16) as tars:
        for number, (image, label) in enumerate(zip(photos.values(), labels, strict=True)):
            tars.write({"__key__": f"{number:04}", "jpg": image, "cls": label})
    expected, scope = ({((16, 3, 224, 224), "float32")}, sorted(labels)), {}
    assert epochs_of_section("From ImageFolder", scope) == [expected] * 3
    assert epochs_of_section("From webdataset", scope) == [expected] * 2
