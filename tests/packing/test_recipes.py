"""Runs the commands of docs/recipes.md, as written, on miniature copies of each layout."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import shardkit
from shardkit.cli.app import app
from tests.support.sources import write_tree

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))


@pytest.fixture
def cook(tmp_path, monkeypatch):
    """Lay out images and lists, run one section's commands, and return the images' bytes."""
    monkeypatch.chdir(tmp_path)

    def run(title, images, lists):
        written = write_tree(tmp_path, images)
        write_tree(tmp_path, {name: "\n".join(rows).encode() for name, rows in lists.items()})
        (script,) = re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.DOTALL)
        for command in script.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(command)
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("shardkit", 0), result.output
        return written

    return run


def class_names(folder, split):
    data = shardkit.open_dataset(folder)
    return {record.key: data.classes[record.label] for record in data[split]}


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text(encoding="utf-8")
    assert SECTIONS
    assert [title for title in SECTIONS if f'"{title}"' not in source] == []


def test_imagenet_gets_one_class_list_for_folders_and_csv(cook, tmp_path):
    synsets = ["n01440764", "n01443537", "n03995372"]
    train = {f"{name}/{name}_{n}.JPEG": name for name in synsets for n in (18, 10026)}
    val = {"ILSVRC2012_val_00048981": synsets[2], "ILSVRC2012_val_00000001": synsets[0]}
    rows = [f"{image},{name} 85 1 499 272 {name} 1 2 30 40 " for image, name in val.items()]
    root = "ILSVRC/Data/CLS-LOC"
    images = [f"{root}/train/{key}" for key in train] + [f"{root}/val/{key}.JPEG" for key in val]
    lists = {"LOC_val_solution.csv": ["ImageId,PredictionString", *rows]}
    written = cook("ImageNet from Kaggle", images, lists)
    data = shardkit.open_dataset(tmp_path / "imagenet")
    assert list(data.classes) == synsets
    assert class_names(tmp_path / "imagenet", "train") == train
    assert class_names(tmp_path / "imagenet", "val") == {f"{k}.JPEG": v for k, v in val.items()}
    assert all(record.image == written[f"{root}/val/{record.key}"] for record in data["val"])


def test_kaggle_ids_find_their_images_and_keep_their_numbers(cook, tmp_path):
    labels = {f"{n * 7919:012x}": (0, 2, 10)[n % 3] for n in range(60)}
    lists = {"train.csv": ["id_code,diagnosis", *(f"{k},{v}" for k, v in labels.items())]}
    cook("A Kaggle train.csv of ids", [f"train_images/{key}.png" for key in labels], lists)
    data = shardkit.open_dataset(tmp_path / "shards")
    packed = {record.key: record.label for split in ("train", "val") for record in data[split]}
    assert packed == {f"{key}.png": label for key, label in labels.items()}
    assert 0 < len(data["val"]) < len(data["train"])


def test_food101_is_split_by_its_lists_and_labelled_by_its_folders(cook, tmp_path):
    ids = {
        "train": ["apple_pie/1005649", "apple_pie/1014775", "waffles/1005755"],
        "test": ["apple_pie/1011328", "waffles/1013916"],
    }
    images = [f"images/{name}.jpg" for names in ids.values() for name in names]
    cook("Food-101", images, {f"meta/{split}.txt": names for split, names in ids.items()})
    for split, names in ids.items():
        expected = {f"{name}.jpg": name.partition("/")[0] for name in names}
        assert class_names(tmp_path / "food101", split) == expected


def test_places365_keeps_its_official_numbers(cook, tmp_path):
    train = {
        "a/airfield/00000001.jpg": 0,
        "a/apartment_building/outdoor/00000001.jpg": 8,
        "z/zen_garden/00000001.jpg": 364,
    }
    val = {"Places365_val_00000001.jpg": 364, "Places365_val_00000002.jpg": 8}
    lists = {
        "places365_train_standard.txt": [f"/{key} {label}" for key, label in train.items()],
        "places365_val.txt": [f"{key} {label}" for key, label in val.items()],
    }
    cook("Places365", [f"data_256/{k}" for k in train] + [f"val_256/{k}" for k in val], lists)
    data = shardkit.open_dataset(tmp_path / "places365")
    assert {record.key: record.label for record in data["train"]} == train
    assert {record.key: record.label for record in data["val"]} == val


def test_file_names_give_labels(cook, tmp_path):
    animals = {"cat.12.jpg": "cat", "dog.3.jpg": "dog"}
    pets = {"great_pyrenees_103.jpg": "great_pyrenees", "Abyssinian_1.jpg": "Abyssinian"}
    images = [f"train/{key}" for key in animals] + [f"images/{key}" for key in pets]
    cook("Labels in file names", images, {"images/Abyssinian_100.mat": []})
    assert class_names(tmp_path / "dogs-vs-cats", "train") == animals
    assert class_names(tmp_path / "pets", "train") == pets
