"""Runs the commands of docs/recipes.md, as written, on miniature copies of each layout."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import shardkit
from shardkit.cli.app import app
from tests.support import inline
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
            result = CliRunner().invoke(app, [*arguments, "--workers=1"], catch_exceptions=False)
            assert (program, result.exit_code) == ("shardkit", 0), result.output
        for code in re.findall(r"```py\n(.*?)```", SECTIONS[title], re.DOTALL):
            exec(code, {})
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


def test_a_kaggle_zip_is_packed_without_unpacking(cook, tmp_path):
    breeds = {f"{n * 7919:08x}a": ("pug", "collie")[n % 2] for n in range(40)}
    rows = "\n".join(["id,breed", *(f"{key},{breed}" for key, breed in breeds.items())])
    write_tree(tmp_path / "loose", [*(f"train/{key}.jpg" for key in breeds), "test/new.jpg"])
    write_tree(tmp_path / "loose", {"labels.csv": rows.encode()})
    shutil.make_archive(tmp_path / "dogs", "zip", tmp_path / "loose")
    cook("A whole Kaggle zip", [], {})
    packed = class_names(tmp_path / "shards", "train") | class_names(tmp_path / "shards", "val")
    assert packed == {f"{key}.jpg": breed for key, breed in breeds.items()}
    test = shardkit.open_dataset(tmp_path / "shards")["test"]
    assert [(record.key, record.label) for record in test] == [("new.jpg", None)]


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


def label_sets(folder):
    data = shardkit.open_dataset(folder)
    return {
        split: {record.key: [data.classes[n] for n in record.labels] for record in records}
        for split, records in data.items()
    }


def test_tiny_imagenet_has_no_class_named_images(cook):
    root, row = "tiny-imagenet-200", "val_0.JPEG\tn02\t0\t32\t44\t62"
    images = [f"{root}/train/{n}/images/{n}_0.JPEG" for n in ("n01", "n02")]
    lists = {f"{root}/val/val_annotations.txt": [row]}
    cook("Tiny-ImageNet", [*images, f"{root}/val/images/val_0.JPEG"], lists)
    assert inline.contents("tiny") == {
        "train": {"n01/images/n01_0.JPEG": "n01", "n02/images/n02_0.JPEG": "n02"},
        "val": {"val_0.JPEG": "n02"},
    }


def test_is_valid_holds_images_out(cook):
    rows = [
        "path,noisy_labels_0,noisy_labels_1,is_valid",
        "a.JPEG,n1,n2,False",
        "b.JPEG,n1,n1,True",
    ]
    cook("Imagenette and other fastai lists", ["a.JPEG", "b.JPEG"], {"noisy_imagenette.csv": rows})
    assert inline.contents("imagenette") == {"train": {"a.JPEG": "n1"}, "val": {"b.JPEG": "n1"}}


def test_vertex_objects_give_labels_and_splits(cook):
    rows = [
        {
            "imageGcsUri": f"{use}.jpg",
            "classificationAnnotation": {"displayName": "wren"},
            "dataItemResourceLabels": {"aiplatform.googleapis.com/ml_use": use},
        }
        for use in ("training", "test")
    ]
    lists = {"export.jsonl": map(json.dumps, rows)}
    cook("Vertex AI's JSON Lines", ["training.jpg", "test.jpg"], lists)
    assert inline.contents("shards") == {
        use: {f"{use}.jpg": "wren"} for use in ("training", "test")
    }


def test_planets_tags_are_labels(cook):
    rows = ["image_name,tags", "train_0,haze primary", "train_1,haze primary"]
    cook(
        "Planet: tags in a cell", [f"train-jpg/train_{n}.jpg" for n in "01"], {"train_v2.csv": rows}
    )
    got = {split: list(labels.values()) for split, labels in label_sets("planet").items()}
    assert got == {"train": [["haze", "primary"]], "val": [["haze", "primary"]]}


def test_x_rays_are_found_in_their_folders(cook):
    truth = {
        "images_001/images/01_1.png": ["Edema", "Mass"],
        "images_002/images/01_2.png": ["No Finding"],
    }
    rows = [
        "Image Index,Finding Labels,Patient ID",
        "01_1.png,Mass|Edema,1",
        "01_2.png,No Finding,1",
    ]
    cook("NIH Chest X-rays", truth.keys(), {"Data_Entry_2017.csv": rows})
    assert list(label_sets("nih").values()) == [truth]


def test_lesions_stay_whole(cook):
    images = [f"HAM10000_images_part_{1 + n % 2}/ISIC_00{n}.jpg" for n in range(4)]
    rows = ["lesion_id,image_id,dx", *(f"HAM_{n // 2},ISIC_00{n},bkl" for n in range(4))]
    cook("HAM10000", images, {"HAM10000_metadata.csv": rows})
    assert sorted(map(sorted, inline.contents("ham").values())) == [images[:2], images[2:]]


def test_isics_columns_are_its_classes(cook):
    lists = {"ISIC_2019_Training_GroundTruth.csv": ["image,MEL,NV,BCC,UNK", "I_0,0.0,1.0,0.0,0.0"]}
    cook("ISIC's ground truth: one-hot columns", ["ISIC_2019_Training_Input/I_0.jpg"], lists)
    data = shardkit.open_dataset("isic")
    assert (list(data.classes), data["train"][0].label) == (["MEL", "NV", "BCC", "UNK"], 1)


def test_roboflows_folders_are_its_splits(cook):
    cells = {"train": "1, 1", "valid": "0, 1"}
    lists = {f"{s}/_classes.csv": ["filename, rook, wren", f"a.jpg, {c}"] for s, c in cells.items()}
    cook("Roboflow's _classes.csv", ["train/a.jpg", "valid/a.jpg"], lists)
    truth = {"train": {"train/a.jpg": ["rook", "wren"]}, "val": {"valid/a.jpg": ["wren"]}}
    assert label_sets("shards") == truth


def test_celebas_minus_one_is_a_no(cook):
    rows = ["2", "5_o_Clock_Shadow Arched_Eyebrows Young ", "01.jpg -1  1  1", "02.jpg -1 -1 -1"]
    cook("CelebA", [f"img_align_celeba/0{n}.jpg" for n in "12"], {"list_attr_celeba.txt": rows})
    assert label_sets("celeba") == {"train": {"01.jpg": ["Arched_Eyebrows", "Young"], "02.jpg": []}}


def test_cubs_files_are_joined_in_a_table(cook):
    keys = ["001.Wren/a.jpg", "001.Wren/b.jpg"]
    lists = {"images.txt": [f"1 {keys[0]}", f"2 {keys[1]}"], "train_test_split.txt": ["1 0", "2 1"]}
    cook("CUB-200", [f"images/{key}" for key in keys], lists)
    assert inline.contents("cub-unsplit") == {"train": dict.fromkeys(keys, "001.Wren")}
    assert inline.contents("cub") == {"test": {keys[0]: "001.Wren"}, "train": {keys[1]: "001.Wren"}}


def test_products_are_split_by_their_lists(cook):
    header = "image_id class_id super_class_id path"
    lists = {
        f"Ebay_{s}.txt": [header, f"9 {n} 1 mug/{n}.JPG"] for n, s in enumerate(["train", "test"])
    }
    cook("Stanford Online Products", ["mug/0.JPG", "mug/1.JPG"], lists)
    assert inline.contents("products") == {"train": {"mug/0.JPG": "0"}, "test": {"mug/1.JPG": "1"}}


def test_gtsrbs_folders_and_list_agree(cook):
    keys = [f"Final_Training/Images/0000{n}/00000_00000.ppm" for n in "01"]
    images = dict.fromkeys([*keys, "Final_Test/Images/00000.ppm"], b"P6 8 8 255\n" + bytes(192))
    cook(
        "GTSRB", images, {"GT-final_test.csv": ["Filename;Width;Height;ClassId", "00000.ppm;8;8;1"]}
    )
    assert inline.contents("gtsrb") == {
        "train": {"00000/00000_00000.ppm": "00000", "00001/00000_00000.ppm": "00001"},
        "test": {"00000.ppm": "00001"},
    }


def test_flickrs_captions_are_a_list(cook):
    cook(
        "Flickr8k", ["Images/a.jpg"], {"captions.txt": ["image,caption", "a.jpg,One", "a.jpg,Two"]}
    )
    assert shardkit.open_dataset("flickr8k")["train"][0].meta == {"caption": ["One", "Two"]}


def test_a_downloads_batches_give_captions_and_no_classes(cook, tmp_path):
    (tmp_path / "download").mkdir()
    for n in "01":
        rows = {"key": [f"0000{n}0007", f"0000{n}0008"], "caption": [n, "failed"]}
        pq.write_table(pa.table(rows), tmp_path / f"download/0000{n}.parquet")
    cook("img2dataset", [f"download/0000{n}/0000{n}0007.jpg" for n in "01"], {})
    got = {r.key: (r.label, r.meta["caption"]) for r in shardkit.open_dataset("shards")["train"]}
    assert got == {f"0000{n}/0000{n}0007.jpg": (None, n) for n in "01"}


def test_an_lst_keeps_its_numbers(cook):
    cook(
        "MXNet and SageMaker .lst", ["images/cat/7.jpg"], {"train.lst": ["7\t1.000000\tcat/7.jpg"]}
    )
    assert inline.contents("shards") == {"train": {"cat/7.jpg": "1"}}


def test_the_paths_of_labelling_tools_find_their_files(cook):
    lists = {
        "studio.csv": ["image,choice", "/data/upload/4/7.jpg,wren"],
        "cvat.csv": ["file,label", "P7.jpg,wren"],
    }
    cook("Label Studio and CVAT", ["media/upload/4/7.jpg", "camera/P7.JPG"], lists)
    assert inline.contents("from-studio") == {"train": {"upload/4/7.jpg": "wren"}}
    assert inline.contents("from-cvat") == {"train": {"P7.JPG": "wren"}}


def test_ground_truths_manifest_names_its_classes(cook):
    row = {
        "source-ref": "s3://b/images/7.jpg",
        "birds": 1,
        "birds-metadata": {"class-name": "wren"},
    }
    cook("SageMaker Ground Truth", ["images/7.jpg"], {"output.manifest": [json.dumps(row)]})
    assert inline.contents("shards") == {"train": {"7.jpg": "wren"}}
