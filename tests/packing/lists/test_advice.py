"""Inputs that could be read two ways. Each message is followed, and must then give the truth."""

import json
import re
import shlex
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardkit
from shardkit.cli.pack import command
from tests.support import inline
from tests.support.sources import jpeg, write_tree

BIRDS = ["wren", "rook", "swift"]
SIX = [f"{n}.jpg" for n in range(6)]
TRUTH = {key: BIRDS[n % 3] for n, key in enumerate(SIX)}
HELD_OUT = {key: BIRDS[n % 3] for n, key in enumerate(SIX) if n > 3}


@pytest.fixture
def pack(source, tmp_path, monkeypatch):
    """Lay out files, and run a command line in their folder. `notes` has warnings or the error."""
    source.mkdir()
    monkeypatch.chdir(source)
    runs = []

    def run(arguments, images=(), **lists):
        write_tree(source, dict.fromkeys(images, jpeg()))
        texts = {name.replace("_", "."): "\n".join(rows).encode() for name, rows in lists.items()}
        write_tree(source, texts)
        given = command.make_context("pack", shlex.split(arguments)).params
        sources, dest = given.pop("arguments"), tmp_path / f"out-{len(runs)}"
        runs.append(dest)
        try:
            summary = inline.pack(sources, dest, **{n: v for n, v in given.items() if v})
        except shardkit.ShardkitError as error:
            return SimpleNamespace(data=None, notes=str(error))
        meta = {r.key: r.meta for split in shardkit.open_dataset(dest).values() for r in split}
        notes = " ".join(summary.warnings)
        return SimpleNamespace(data=inline.contents(dest), notes=notes, meta=meta, summary=summary)

    return run


def advice(result, flag):
    """Return the flag with its value, as the message spells them."""
    found = re.search(rf"{flag} ('[^']*'|\S+?)(?=\.?(?: |$))", result.notes)
    assert found, result.notes
    return found[0]


def rows(template):
    return [template.format(n=n, key=key, bird=TRUTH[key]) for n, key in enumerate(SIX)]


# Held-out images


@pytest.mark.parametrize("flags", ["--labels top", "--label-pattern '^(\\w+)/'", "--labels none"])
@pytest.mark.parametrize("name", ["test", "testlist01", "ValSet", "dev", "test-partition"])
def test_a_list_named_for_a_split_is_pointed_out_whatever_the_labels(pack, name, flags):
    images = [f"{bird}/{n}.jpg" for bird in BIRDS for n in range(2)]
    lists = {"train_txt": images[::2], f"{name}_txt": images[1::2]}
    arguments = f"train.txt {name}.txt {flags}"
    first = pack(arguments, images, **lists)
    assert list(first.data) == ["train"]
    second = pack(f"{arguments} {advice(first, '--split-map')}")
    held_out = re.match("(?i)test|val|dev", name)[0].lower()
    assert {s: sorted(keys) for s, keys in second.data.items()} == {
        "train": sorted(images[::2]),
        held_out: sorted(images[1::2]),
    }
    assert second.notes == ""


def test_lists_in_split_folders_are_pointed_out(pack):
    lists = {f"{split}/l_csv": ["file,label", "1.jpg,a"] for split in ("train", "valid")}
    first = pack("*/l.csv", ["train/1.jpg", "valid/1.jpg"], **lists)
    second = pack(f"*/l.csv {advice(first, '--split-map')}")
    assert second.data == {"train": {"train/1.jpg": "a"}, "val": {"valid/1.jpg": "a"}}


def test_split_folders_in_the_paths_of_a_list_are_pointed_out(pack):
    keys = ["data/raw/train2017/1.jpg", "data/raw/val2017/2.jpg"]
    first = pack("l.csv", keys, l_csv=["file,label", *(f"{key},a" for key in keys)])
    second = pack(f"l.csv {advice(first, '--split-map')}")
    assert second.data == {"train": {keys[0]: "a"}, "val": {keys[1]: "a"}}


def test_a_list_for_training_and_validation_together_is_no_held_out_list(pack):
    assert pack("trainval.txt", SIX, trainval_txt=rows("{key} {bird}")).notes == ""


@pytest.mark.parametrize(
    ("column", "train", "other", "split"),
    [
        ("is_valid", "False", "True", "val"),
        ("is_test", "0", "1", "test"),
        ("is_training_image", "1", "0", "test"),
        ("Usage", "train", "PublicTest", "publictest"),
        ("test", "False", "True", "test"),
        ("holdout", "n", "y", "holdout"),
        ("is_valid", "", "x", "val"),
        ("stage", "train", "holdout", "holdout"),
    ],
)
@pytest.mark.parametrize("flags", ["", "--meta-columns none"])
def test_a_column_that_holds_images_out_is_pointed_out(pack, column, train, other, split, flags):
    cells = [f"{key},{bird},{other if key in HELD_OUT else train}" for key, bird in TRUTH.items()]
    first = pack(f"l.csv {flags}", SIX, l_csv=[f"fname,labels,{column}", *cells])
    assert first.data == {"train": TRUTH}
    second = pack(f"l.csv {advice(first, '--split-column')}")
    assert (second.data[split], len(second.data["train"])) == (HELD_OUT, 4)
    assert bool(second.notes) == (not train)  # rows without a split are pointed out


@pytest.mark.parametrize(
    ("column", "train", "other"), [("mode", "tr", "te"), ("x", "TRN", "TST"), ("set", "T", "H")]
)
def test_abbreviated_splits_are_pointed_out_with_their_map(pack, column, train, other):
    cells = [f"{key},{bird},{other if key in HELD_OUT else train}" for key, bird in TRUTH.items()]
    first = pack("l.csv", SIX, l_csv=[f"file,label,{column}", *cells])
    filled = advice(first, "--split-map").replace("h=?", "h=test").replace("t=?", "t=train")
    second = pack(f"l.csv {advice(first, '--split-column')} {filled}")
    assert (second.data["test"], len(second.data["train"])) == (HELD_OUT, 4)


def test_a_language_is_no_split(pack):
    assert pack("l.csv", SIX, l_csv=["file,label,lang", "0.jpg,a,te", "1.jpg,a,hi"]).notes == ""


def test_a_mark_for_held_out_images_is_seen_below_many_blanks(pack):
    listed = ["file,label,is_valid", *["0.jpg,a,"] * 300, "1.jpg,a,x"]
    first = pack("l.csv", SIX, l_csv=listed)
    assert pack(f"l.csv {advice(first, '--split-column')}").data["val"] == {"1.jpg": "a"}


def test_numbered_splits_are_mapped_to_names(pack):
    cells = [f"{key},{bird},{n // 2}" for n, (key, bird) in enumerate(TRUTH.items())]
    assert "--split-map" in pack("l.csv", SIX, l_csv=["file,label,partition", *cells]).notes
    assert "--split-map" in pack("l.csv --split-column partition").notes
    got = pack("l.csv --split-column partition --split-map '2=test,*=train'").data
    assert (got["test"], len(got["train"])) == (HELD_OUT, 4)
    misspelt = pack("l.csv --split-column partition --split-map '3=test,*=train'")
    assert misspelt.data is None
    assert "names 3, but 'partition' has 0, 1, 2" in misspelt.notes


def test_values_that_cannot_name_a_split_get_their_map(pack):
    first = pack("l.csv", SIX, l_csv=["file,split", "0.jpg,Training", "1.jpg,Public Test"])
    second = pack(f"l.csv {advice(first, '--split-map')}")
    assert second.data == {"train": {"0.jpg": None}, "test": {"1.jpg": None}}


def test_an_image_root_named_for_a_split_is_pointed_out(pack):
    first = pack("l.txt --image-root val_256", ["val_256/0.jpg"], l_txt=["0.jpg a"])
    second = pack(f"l.txt --image-root val_256 {advice(first, '--split-name')}")
    assert second.data == {"val": {"0.jpg": "a"}}


@pytest.mark.parametrize("document", [TRUTH, {"rows": [{"file": key} for key in SIX]}])
def test_one_json_document_is_sent_to_a_table(pack, document):
    assert "shardkit.pack" in pack("l.json", SIX, l_json=[json.dumps(document)]).notes


def test_a_split_map_that_names_nothing_is_refused(pack):
    assert pack("l.txt --split-map 'x.txt=val,*=train'", SIX, l_txt=SIX).data is None
    assert pack(". --split-map x=val").data is None


@pytest.mark.parametrize(
    ("source_name", "ending"), [("d --labels none", ""), ("a.txt b.txt c.txt", ".txt")]
)
def test_a_misspelt_name_in_a_split_map_is_pointed_out(pack, source_name, ending):
    keys = [f"d/{name}/1.jpg" for name in "abc"]
    lists = {f"{name}_txt": [f"{key} wren"] for name, key in zip("abc", keys, strict=True)}
    arguments = f"{source_name} --split-map 'b{ending}=val,cc{ending}=test,*=train'"
    assert f"--split-map names cc{ending}, which is no" in pack(arguments, keys, **lists).notes
    right = pack(arguments.replace("cc", "c"))
    assert (sorted(right.data), right.notes) == (["test", "train", "val"], "")


@pytest.mark.parametrize("title", ["split", "set"])
@pytest.mark.parametrize(("train", "other"), [("fit", "holdout"), ("train", "dev")])
def test_a_split_that_the_header_of_lines_names_never_joins_the_label(pack, title, train, other):
    cells = [f"{key} {bird} {other if key in HELD_OUT else train}" for key, bird in TRUTH.items()]
    first = pack("l.txt", SIX, l_txt=[f"file label {title}", *cells])
    assert first.data is None
    second = pack(f"l.txt {advice(first, '--columns')}")
    assert (second.data[other], len(second.data[train])) == (HELD_OUT, 4)
    assert second.summary.skipped == {}


@pytest.mark.parametrize("title", ["is_valid", "partition"])
def test_lines_whose_only_other_column_is_named_like_a_split_are_pointed_out(pack, title):
    cells = [f"{key} {key in HELD_OUT:d}" for key in SIX]
    first = pack("l.txt", SIX, l_txt=[f"file {title}", *cells])
    filled = advice(first, "--split-map").replace("1=?", "1=val").replace("?", "train")
    second = pack(f"l.txt {advice(first, '--split-column')} {filled}")
    assert second.data["val"] == dict.fromkeys(HELD_OUT)
    assert pack("l.txt", l_txt=["file split", *cells]).data is None
    assert pack("l.txt", l_txt=["file kind", *cells]).notes == ""


def test_a_nested_field_of_splits_is_pointed_out(pack):
    objects = [
        {
            "image": {"file": key},
            "label": bird,
            "info": {"use": "val" if key in HELD_OUT else "train"},
        }
        for key, bird in TRUTH.items()
    ]
    assert "'image.file'" in pack("l.json", SIX, l_json=[json.dumps(objects, indent=1)]).notes
    first = pack("l.json --path-column image.file")
    second = pack(f"l.json --path-column image.file {advice(first, '--split-column')}")
    assert second.data["val"] == HELD_OUT


@pytest.mark.parametrize(
    "names",
    [
        ["seg_train/a/1.jpg", "seg_test/a/2.jpg"],
        ["trainingSet/a/1.jpg", "testSet/a/2.jpg"],
        ["trainval/a/1.jpg", "test/a/2.jpg"],
        ["Training/a/1.jpg", "PublicTest/a/2.jpg"],
        ["a/train/1.jpg", "a/test/2.jpg"],
    ],
)
def test_folders_that_look_like_splits_become_splits(pack, names):
    first = pack(". --labels parent", names)
    second = pack(f". --labels parent {advice(first, '--split-map')}")
    assert second.data == {"train": {names[0]: "a"}, "test": {names[1]: "a"}}


@pytest.mark.parametrize(("no", "yes"), [("falsch", "wahr"), ("", "ja")])
def test_a_yes_or_no_in_other_words_is_pointed_out(pack, no, yes):
    cells = [f"{key},{bird},{yes if key in HELD_OUT else no}" for key, bird in TRUTH.items()]
    first = pack("l.csv", SIX, l_csv=["file,label,is_valid", *cells])
    filled = advice(first, "--split-map").replace(f"{yes}=?", f"{yes}=val").replace("?", "train")
    assert pack(f"l.csv {advice(first, '--split-column')} {filled}").data["val"] == HELD_OUT


def test_splits_in_the_names_of_files_are_pointed_out(pack):
    keys = ["train_01.jpg", "test_01.jpg", "test_tube_01.jpg"]
    assert "test_01.jpg" in pack("l.txt", keys, l_txt=keys).notes
    assert pack("l.txt", l_txt=keys[::2]).notes == ""


def test_an_id_beside_a_nested_field_of_paths_is_pointed_out(pack):
    tasks = [{"id": n + 1, "data": {"image": SIX[n]}, "label": TRUTH[SIX[n]]} for n in range(4)]
    first = pack("l.json", SIX, l_json=[json.dumps(tasks)])
    second = pack(f"l.json {advice(first, '--path-column')}")
    assert (second.data, second.notes) == ({"train": {k: TRUTH[k] for k in SIX[:4]}}, "")


# What is no class


@pytest.mark.parametrize("form", ["[{}, {}, {}, {}]", "{},{},{},{}", "[{}. {}. {}. {}.]"])
def test_a_vector_of_0_and_1_marks_positions(pack, form):
    def listed(*vectors):
        return ["file,label", *(f'{SIX[n]},"{form.format(*v)}"' for n, v in enumerate(vectors))]

    assert pack("l.csv", SIX, l_csv=listed("0010", "1000")).data == {
        "train": {"0.jpg": "2", "1.jpg": "0"}
    }
    assert "--multi-label" in pack("l.csv", l_csv=listed("0110", "1000", "0000")).notes
    got = pack("l.csv --multi-label")
    assert got.summary.classes == [*"0123"]
    assert [got.meta[key]["labels"] for key in SIX[:3]] == [[1, 2], [0], []]


def test_decimal_commas_of_0_and_1_are_no_vectors(pack):
    got = pack("l.csv", SIX, l_csv=["0.jpg;1,0", "1.jpg;0,0"])
    assert got.data == {"train": {"0.jpg": "1", "1.jpg": "0"}}


@pytest.mark.parametrize(
    "cells", [("('a b', 'c')", "('c',)"), ('[[["a b"]],[["c"],null]]', '[[["c"]]]')]
)
def test_tuples_and_nested_choices_are_lists_of_labels(pack, cells):
    listed = ["file\tlabel", *(f"{SIX[n]}\t{cell}" for n, cell in enumerate(cells))]
    assert pack("l.tsv", SIX, l_tsv=listed).data is None
    got = pack("l.tsv --multi-label")
    assert got.summary.classes == ["a b", "c"]
    assert [got.meta[key]["labels"] for key in SIX[:2]] == [[0, 1], [1]]


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("false", "true"), ("-1", "1")])
def test_two_one_hot_places_are_not_two_labels(pack, no, yes):
    listed = [f"0.jpg\t[{no}, {yes}]", f"1.jpg\t[{yes}, {no}]"]
    got = pack("l.tsv --multi-label", SIX, l_tsv=listed)
    assert [got.meta[key]["labels"] for key in SIX[:2]] == [[1], [0]]


def test_unsure_places_in_a_vector_are_refused(pack):
    got = pack("l.tsv --multi-label", SIX, l_tsv=["0.jpg\t[0, 1, -1]"])
    assert (got.data, "-1 beside 0" in got.notes) == (None, True)


@pytest.mark.parametrize("broken", ["[1, null, 0]", "[1, 0]", "[1, 2, 0]", "1"])
def test_one_broken_vector_never_turns_the_others_into_labels(pack, broken):
    got = pack("l.tsv --multi-label", SIX, l_tsv=["0.jpg\t[0, 1, 1]", f"1.jpg\t{broken}"])
    assert (got.data, "row 2 of l.tsv" in got.notes) == (None, True)


def test_labels_that_repeat_are_read_by_the_pattern_that_is_named(pack):
    first = pack("l.tsv --multi-label", SIX, l_tsv=["0.jpg\t[0, 1, 1]", "1.jpg\t[2]"])
    second = pack(f"l.tsv --multi-label {advice(first, '--label-pattern')}")
    assert [second.meta[key]["labels"] for key in SIX[:2]] == [[0, 1], [2]]


@pytest.mark.parametrize("gap", ["", "NaN", "[]"])
def test_a_missing_vector_is_not_one_of_zeros(pack, gap):
    got = pack("l.tsv --multi-label", SIX, l_tsv=["0.jpg\t[0, 1, 1]", f"1.jpg\t{gap}"])
    assert (list(got.meta), got.summary.skipped) == (["0.jpg"], {"no_label": 1})


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["cat dog", "cat", "owl"], ["cat", "dog", "owl"]),
        (["haze slash_burn", "cloudy"], ["cloudy", "haze", "slash_burn"]),
    ],
)
def test_a_few_tags_between_spaces_are_pointed_out(pack, cells, classes):
    listed = ["file,label", *(f"{SIX[n]},{cell}" for n, cell in enumerate(cells))]
    assert "--multi-label" in pack("l.csv", SIX, l_csv=listed).notes
    assert pack("l.csv --multi-label").summary.classes == classes


def test_names_that_were_divided_at_spaces_are_pointed_out(pack):
    listed = ["file,label", "0.jpg,sea lion", "1.jpg,polar bear", "2.jpg,sea lion"]
    first = pack("l.csv --multi-label", SIX, l_csv=listed)
    second = pack(f"l.csv --multi-label {advice(first, '--label-pattern')}")
    assert (second.summary.classes, second.notes) == (["polar bear", "sea lion"], "")


def test_ranges_in_round_brackets_are_classes(pack):
    got = pack("l.tsv", SIX, l_tsv=["0.jpg\t(0, 2)", "1.jpg\t(25, 32)"])
    assert got.data == {"train": {"0.jpg": "(0, 2)", "1.jpg": "(25, 32)"}}


def test_a_list_that_only_numbers_the_splits_is_pointed_out(pack):
    cells = [f"{key} {n // 2}" for n, key in enumerate(SIX)]
    first = pack("eval-partition.txt", SIX, **{"eval-partition_txt": cells})
    filled = advice(first, "--split-map").replace("2=?", "2=test").replace("?", "train")
    second = pack(f"eval-partition.txt {advice(first, '--split-column')} {filled}")
    assert second.data["test"] == dict.fromkeys(HELD_OUT)


def test_tags_that_never_stand_alone_are_pointed_out(pack):
    tags = [
        f"{sky} {ground}" for sky in ("sunny", "misty") for ground in ("lake", "barn", "barn lake")
    ]
    cells = [f"{key},{cell}" for key, cell in zip(SIX, tags, strict=True)]
    assert "--multi-label" in pack("l.csv", SIX, l_csv=["file,label", *cells]).notes
    assert pack("l.csv --multi-label").summary.classes == ["barn", "lake", "misty", "sunny"]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [(["wren;rook", "wren", "swift"], ["rook", "swift", "wren"]), (['"3,0"', "1", "2"], [*"0123"])],
)
def test_two_labels_in_one_cell_are_refused(pack, cells, classes):
    listed = ["file,label", *(f"{key},{cell}" for key, cell in zip(SIX, cells, strict=False))]
    first = pack("l.csv", SIX, l_csv=listed)
    assert (first.data, "--multi-label" in first.notes) == (None, True)
    assert pack("l.csv --multi-label").summary.classes == classes


@pytest.mark.parametrize("listed", [["0.jpg;3,0", "1.jpg;1"], ['0.jpg,"3,0"', '1.jpg,"1,0"']])
def test_a_decimal_comma_is_still_a_number(pack, listed):
    assert pack("l.csv", SIX, l_csv=listed).data == {"train": {"0.jpg": "3", "1.jpg": "1"}}


def test_a_row_of_attributes_is_no_class(pack):
    first = pack("l.txt", SIX, l_txt=rows("{key}  {n} -1  1"))
    assert (first.data, "--label-column" in first.notes) == (None, True)
    assert pack("l.txt --label-column 2").data["train"]["4.jpg"] == "4"
    assert "--columns" in pack("l.txt", l_txt=rows("{key} {n} {bird}")).notes
    boxes = pack("l.txt", l_txt=rows("{key} {bird} {n} 2 30 40"))
    assert "--columns" in boxes.notes
    assert pack("l.txt --columns path,label,x,y,w,h").data == {"train": TRUTH}


def test_last_words_that_may_be_splits_are_asked_about(pack):
    first = pack("l.txt", SIX, l_txt=["0.jpg blood test", "1.jpg freight train"])
    splits, labels = re.findall(r"--columns [\w,]+", first.notes)
    assert first.data is None
    assert pack(f"l.txt {splits}").data == {
        "test": {"0.jpg": "blood"},
        "train": {"1.jpg": "freight"},
    }
    assert pack(f"l.txt {labels}").data == {
        "train": {"0.jpg": "blood test", "1.jpg": "freight train"}
    }


def test_classes_that_are_splits_are_pointed_out(pack):
    assert (
        "look like splits"
        in pack("l.csv", SIX, l_csv=["file,label", "0.jpg,train", "1.jpg,val"]).notes
    )


@pytest.mark.parametrize("wrapper", ["images", "test"])
def test_a_wrapper_in_a_held_out_split_is_no_class(pack, wrapper):
    names = ["t/train/a/images/1.jpg", "t/train/b/images/1.jpg", f"t/test/{wrapper}/1.jpg"]
    first = pack("t --labels top", names, classes_txt=["a", "b", wrapper])
    assert (first.data, "--split-name test" in first.notes) == (None, True)
    assert pack("t --labels top --classes classes.txt").data["test"] == {names[2][2:]: wrapper}


@pytest.mark.parametrize(
    ("images", "masks"), [("images", "masks"), ("JPEGImages", "SegmentationClass")]
)
def test_images_beside_masks_are_no_classes(pack, images, masks):
    first = pack(
        "d", [f"d/{split}/{f}/1.png" for split in ("train", "val") for f in (images, masks)]
    )
    glob = re.search("'FOLDER(.*?)'", first.notes)[1]
    assert pack(f"d{glob} --labels none").data == {
        split: {f"{split}/{images}/1.png": None} for split in ("train", "val")
    }


def test_masks_may_be_a_class(pack):
    assert pack(".", ["masks/1.jpg", "no_masks/1.jpg"]).notes == ""
    assert "masks is read as a class" in pack("d", ["d/masks/1.jpg", "d/original/1.jpg"]).notes


@pytest.mark.parametrize(
    "names",
    [["00000/000000001.jpg", "00001/000010001.jpg"], ["part_1/a.jpg", "part_2/b.jpg"]],
)
def test_batches_of_files_are_pointed_out(pack, names):
    assert "--labels none" in pack(".", names).notes
    assert pack(". --labels none").data == {"train": dict.fromkeys(names)}
    assert pack(". --labels top").notes == ""


def test_a_downloaders_batches_are_refused(pack, source):
    pq.write_table(pa.table({"key": ["000000001"]}), source / "00000.parquet")
    assert pack(".", ["00000/000000001.jpg", "00001/000010001.jpg"]).data is None


@pytest.mark.parametrize("twin", ["hot\xa0dog", "\uff48\uff4f\uff54 dog", "hot dog\u200b"])
@pytest.mark.parametrize("source_name", ["d", "l.csv"])
def test_a_label_that_only_looks_the_same_joins_its_class(pack, twin, source_name):
    keys = {"hot dog/1.jpg": "hot dog", f"{twin}/1.jpg": twin, "bun/1.jpg": "bun"}
    listed = ["file,label", *(f"d/{key},{label}" for key, label in keys.items())]
    got = pack(source_name, [f"d/{key}" for key in keys], l_csv=listed, c_txt=keys.values())
    assert (got.summary.classes, ascii(twin) in got.notes) == (["bun", "hot dog"], True)
    assert "two classes." not in got.notes
    assert len(pack(f"{source_name} --classes c.txt").summary.classes) == 3


def test_a_full_width_letter_alone_is_a_class(pack):
    assert pack(".", ["A/1.jpg", "\uff21/1.jpg"]).summary.classes == ["A", "\uff21"]


def test_numbered_folders_can_be_numbered_as_imagefolder_does(pack, source):
    folders = [str(n) for n in range(12)]
    first = pack(".", [f"{name}/a.jpg" for name in folders])
    assert (first.summary.classes, "--sort-classes" in first.notes) == (folders, True)
    second = pack(". --sort-classes")
    assert (second.summary.classes, second.notes) == (sorted(folders), "")
    assert pack("[0-9]/*").notes == ""


# Values


def test_a_point_among_decimal_commas_is_not_read_as_one(pack):
    listed = ["path;label;mass;seen;x", "0.jpg;a;0,5;7;1.25", "1.jpg;b;1.234,5;1.500;2.500"]
    got = pack("l.csv", SIX, l_csv=listed)
    assert got.meta["1.jpg"] == {"mass": "1.234,5", "seen": "1.500", "x": 2.5}
    assert "'seen' is stored as text, because '1.500' in row 3" in got.notes
    alone = pack("l.csv", l_csv=["path;seen", "0.jpg;1.500"])
    assert (alone.meta["0.jpg"], "may be in thousands" in alone.notes) == ({"seen": 1.5}, True)
    assert pack("l.csv", l_csv=["path;mass;x", "0.jpg;0,5;0.250"]).meta["0.jpg"]["x"] == 0.25


@pytest.mark.parametrize("flags", ["", "--label-column 2"])
def test_a_first_row_that_names_an_image_is_no_header(pack, flags):
    first = pack(f"l.csv {flags}", SIX, l_csv=["0,owl", *rows("{key},{bird}")[1:]])
    assert first.data is None
    assert pack(f"l.csv {advice(first, '--columns')}").data == {"train": TRUTH | {"0.jpg": "owl"}}


@pytest.mark.parametrize("header", ["path,label,name,bucket,size", "name,label,x,bucket,size"])
def test_a_shops_list_is_no_inventory_report(pack, gcs, header):
    got = pack("l.csv", SIX, l_csv=[header, *rows("{key},{bird},n{n},cheap,4{n}")])
    assert (got.data, list(gcs.log)) == ({"train": TRUTH}, [])


@pytest.mark.parametrize(
    ("name", "listed", "flags"),
    [
        ("l_txt", ["n class_id super path", *rows("{n}  {bird} 1   {key}")], ""),
        ("l_txt", ["6", "image_name  category", *rows("{key}   {bird}")], ""),
        ("l_txt", ["6", "image_name  kind", *rows("{key}   {bird}")], "--label-column kind"),
        ("l_txt", ["6", "kind size ", *rows("{key} {bird}  1")], "--label-column kind"),
        ("l_txt", ["6", *rows("{key} {bird}")], ""),
        ("l_txt", rows("{n} {key} {bird}"), "--path-column 2 --label-column 3"),
        ("l_txt", rows("{bird} {key}"), "--path-column 2"),
        ("l_txt", ["#id n bird", *rows("{n} 7 {bird}")], "--path-column 1 --label-column 3"),
        ("l_csv", ["file label size", *rows("{key} {bird} 1")], ""),
        ("l_lst", rows("{n}\t{bird}\t{key}"), "--label-column 2"),
        ("l_json", [json.dumps([{"file": k, "label": v} for k, v in TRUTH.items()])], ""),
        (
            "l_manifest",
            rows('{{"source-ref":"{key}","job":{n},"job-metadata":{{"class-name":"{bird}"}}}}'),
            "--label-column job-metadata.class-name",
        ),
        ("l_jsonl", rows('{{"file":"{key}","a":{{"b.c":"{bird}"}}}}'), "--label-column a.b.c"),
    ],
)
def test_tables_of_every_form_are_read(pack, name, listed, flags):
    got = pack(f"{name.replace('_', '.')} {flags}", SIX, **{name: listed})
    assert (got.data, got.notes, got.summary.skipped) == ({"train": TRUTH}, "", {})


def test_a_word_too_many_between_spaces_shifts_no_cell(pack):
    got = pack("l.txt", SIX, l_txt=["file label size", "0.jpg wren 1", "1.jpg barn owl 2"])
    assert "Row 3 of l.txt has 4 cells" in got.notes


# Paths


@pytest.mark.parametrize(
    ("written", "stored", "cause"),
    [
        ("P{n}.jpg", "p{n}.JPG", "p0.JPG"),
        ("Birds/{n}.jpg", "birds/{n}.jpg", "birds/0.jpg"),
        ("{n}", "00{n}.jpg", "000.jpg"),
        ("{n}.jpg", "{n}.png", "0.png"),
        ("s{n}", "part_{half}/s{n}.jpg", "part_1/s5.jpg"),
        ("/data/upload/4/{n}.jpg", "upload/4/{n}.jpg", "upload/4/0.jpg"),
        ("C:\\Users\\me\\birds\\{n}.jpg", "birds/{n}.jpg", "copied"),
        ("https://example.com/birds/{n}.jpg", "birds/{n}.jpg", "copied"),
    ],
)
def test_paths_that_nearly_match_are_explained_and_can_be_taken(pack, written, stored, cause):
    keys = {stored.format(n=n, half=n // 3): BIRDS[n % 3] for n in range(6)}
    listed = ["file,label", *rows(written + ",{bird}")]
    first = pack("l.csv --image-root m", [f"m/{key}" for key in keys], l_csv=listed)
    assert (first.data, cause in first.notes, "--loose-paths" in first.notes) == (None, True, True)
    assert pack("l.csv --image-root m --loose-paths").data == {"train": keys}


def test_a_few_paths_that_nearly_match_are_skipped_with_the_cause(pack):
    first = pack("l.csv", [*SIX[:5], "5.JPG"], l_csv=["file,label", *rows("{key},{bird}")])
    assert (len(first.data["train"]), "'5.jpg' for the file '5.JPG'" in first.notes) == (5, True)
    assert "--loose-paths" in pack("l.csv --max-skipped 0").notes
    assert pack("l.csv --loose-paths").data["train"]["5.JPG"] == "swift"


@pytest.mark.parametrize(
    ("files", "listed"),
    [
        (["train/1.jpg", "test/1.jpg"], ["1,a"]),
        (["1.jpg"], ["cat/1.jpg,a", "dog/1.jpg,a"]),
        (["01.jpg", "001.jpg"], ["1,a"]),
    ],
)
def test_loose_paths_never_choose_between_two_images(pack, files, listed):
    assert pack("l.csv --loose-paths", files, l_csv=["file,label", *listed]).data is None


def test_loose_paths_never_take_the_image_of_another_folder_or_row(pack):
    listed = ["file,label", "cat/1.jpg,cat", "cat/2.jpg,cat", "2.jpg,owl"]
    got = pack("l.csv --loose-paths", ["dog/1.jpg", "cat/2.jpg"], l_csv=listed)
    assert got.data == {"train": {"cat/2.jpg": "cat"}}


@pytest.mark.parametrize(
    ("listed", "flag"),
    [
        (["wren/0.jpg", "rook/1.jpg"], "--image-root"),
        (["1 images/wren/0.jpg", "2 images/rook/1.jpg"], "--path-column"),
    ],
)
def test_the_flag_for_a_list_that_finds_nothing_finds_all(pack, listed, flag):
    first = pack("l.txt --labels parent", ["images/wren/0.jpg", "images/rook/1.jpg"], l_txt=listed)
    second = pack(f"l.txt --labels parent {advice(first, flag)}")
    assert sorted(second.data["train"].values()) == ["rook", "wren"]


def test_ids_before_labels_with_numbers_are_read_by_their_columns(pack):
    first = pack("l.txt", SIX, l_txt=["0 Van 2012", "1 Pickup Truck 2009"])
    second = pack(f"l.txt {advice(first, '--columns').rstrip(',')}")
    assert second.data == {"train": {"0.jpg": "Van 2012", "1.jpg": "Pickup Truck 2009"}}


# Several columns or rows for one image


def test_one_hot_columns_give_a_single_label_in_their_order(pack):
    cells = [
        f"{key},3{n}," + ",".join(f"{k == n % 3:d}.0" for k in range(3))
        for n, key in enumerate(SIX)
    ]
    first = pack("l.csv", SIX, l_csv=["filename,age,Wren,Rook,Swift", *cells])
    second = pack(f"l.csv {advice(first, '--label-column')}")
    assert second.summary.classes == ["Wren", "Rook", "Swift"]
    assert second.data == {"train": {key: bird.title() for key, bird in TRUTH.items()}}
    assert second.meta["4.jpg"] == {"age": 34}


def test_columns_that_are_not_one_hot_ask_for_several_labels(pack):
    first = pack("l.csv", SIX, l_csv=["file,a,b", "0.jpg,1,1", "1.jpg,0,1"])
    assert "--label-column 'a..b' --multi-label" in first.notes
    assert "--multi-label" in pack("l.csv --label-column a..b").notes


def test_captions_are_kept_as_a_list(pack):
    got = pack("c.txt", SIX, c_txt=["image,caption", "0.jpg,A wren", "1.jpg,7", "0.jpg,On a wall"])
    assert got.meta == {"0.jpg": {"caption": ["A wren", "On a wall"]}, "1.jpg": {"caption": ["7"]}}


def test_other_values_of_repeated_rows_are_kept_by_the_flag_that_is_named(pack):
    listed = ["file,label,x,note", "0.jpg,a,1,", "1.jpg,a,5,k", "0.jpg,a,2,m"]
    first = pack("l.csv", SIX, l_csv=listed)
    assert pack(f"l.csv {advice(first, '--list-columns')}").meta == {
        "0.jpg": {"x": [1, 2], "note": [None, "m"]},
        "1.jpg": {"x": [5], "note": ["k"]},
    }
