import pytest

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources.lists.source import ListSource
from tests.support.sources import write_tree

KEYS = ["cat/1.jpg", "cat/2.jpg", "dog/3.jpg"]


def listed(header, *cells):
    return (
        header + "\n" + "".join(f"{key},{cell}\n" for key, cell in zip(KEYS, cells, strict=False))
    )


def labels(found):
    return list(found.column("label").values())


@pytest.mark.parametrize(
    "header", ["filename,class", "Image ID,Category", "file_path,target", "id,breed", "pic,label"]
)
def test_usual_column_names_need_no_flag(read, header):
    assert labels(read(listed(header, "a", "b"))) == ["a", "b"]


def test_a_class_named_like_a_column_is_no_header(read):
    assert labels(read("cat/1,door\ncat/2,key\ndog/3,door\n", path_column=1))[1] == "key"


def test_a_column_of_paths_wins_over_a_column_of_ids(read):
    found = read("image_id,path,label\n7,cat/1.jpg,a\n")
    assert found.column("meta/image_id") == {"cat/1.jpg": 7}


@pytest.mark.parametrize(
    ("text", "flag", "answer"),
    [
        ("file,image,label\ncat/1.jpg,cat/2.jpg,a\n", "--path-column", {"path_column": "File"}),
        ("id,mask,label\ncat/1,cat/2.jpg,a\n", "--path-column", {"path_column": "id"}),
        ("isic,label\ncat/1,a\n", "--path-column", {"path_column": "isic"}),
        ("cat/1,a\n", "--path-column", {"path_column": 1}),
        ("path,label,class\ncat/1.jpg,a,b\n", "--label-column", {"label_column": "label"}),
        ("cat/1.jpg,b,a\n", "--label-column", {"label_column": 3}),
    ],
)
def test_an_ambiguous_list_asks_at_once_for_the_flag_that_settles_it(
    read, images, text, flag, answer
):
    assert read(text, **answer).column("label") == {"cat/1.jpg": "a"}
    with pytest.raises(UsageError, match=flag):
        ListSource([str(images / "list.csv")], PackOptions())


@pytest.mark.parametrize("option", ["path", "label", "split", "group"])
def test_an_unknown_column_is_refused_with_the_real_ones(read, option):
    with pytest.raises(UsageError, match=f"--{option}-column: .*'nope'.*'path', 'label'"):
        read(listed("path,label", "a"), **{f"{option}_column": "nope"})


def test_a_list_without_labels_says_how_to_get_them(read):
    found = read(listed("path,kind", "a"))
    assert "label" not in found.table.column_names
    assert "--label-column" in found.warnings[0]
    assert not read(listed("path,kind", "a"), labels="none").warnings


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3.0", "3", "1e+01"], ["3", "3", "10"]),
        (["007", "8", "9"], ["007", "8", "9"]),
        (["1", "NaN", "#N/A"], ["1", None, None]),
        ([" cat ", "cafe\u0301", "caf\u00e9"], ["cat", "caf\u00e9", "caf\u00e9"]),
        (["none", "hot dog", "dog"], ["none", "hot dog", "dog"]),
    ],
)
def test_labels_are_what_the_author_meant(read, cells, expected):
    assert labels(read(listed("path,label", *cells))) == expected


@pytest.mark.parametrize(
    ("cells", "fault"),
    [
        (["1", "0.25"], r"fractions, such as '0.25' in row 3"),
        (["1", '"0,5"'], "fractions"),
        (["cat", "cat|dog"], r"lists, such as 'cat\|dog' in row 3"),
        (["haze", "road", "haze road"], "lists"),
        (["0 4", "2 5"], "lists"),
        (["['cat']", "[]"], "lists"),
    ],
)
def test_a_column_that_holds_no_classes_is_refused_and_can_travel_as_meta(read, cells, fault):
    text = listed("path,label", *cells)
    with pytest.raises(UsageError, match=fault + ".*--labels none"):
        read(text)
    assert "label" in read(text, labels="none").meta


def test_json_lists_of_labels_are_refused(read):
    with pytest.raises(UsageError, match="lists"):
        read('{"path":"cat/1.jpg","labels":["a","b"]}', "a.jsonl")


def test_thousands_of_one_off_labels_are_refused_unless_they_are_the_classes(read):
    text = "path,label\ncat/1.jpg,x\n" + "".join(f"{n}.jpg,c{n}\n" for n in range(1500))
    with pytest.raises(UsageError, match="1,501 labels that occur only once"):
        read(text)
    assert len(read(text, classes=["x"]).rows) == 1501


def test_labels_that_differ_only_in_spelling_are_pointed_out(read):
    assert "look alike" in read(listed("path,label", "cat", "cat\0")).warnings[0]
    (warning,) = read(listed("path,label", "cat", "Cat.")).warnings
    assert "'Cat.' in row 3" in warning


@pytest.mark.parametrize("title", ["", "My photos,,\n\n", "# Exported: today\nBy,me\n", "sep=,\n"])
def test_a_list_without_a_header_is_read_by_its_values(read, title):
    found = read(title + "TRAIN,cat/1.jpg,a\nTEST,cat/2.jpg,b\nTEST,dog/3.jpg,a\n")
    assert labels(found) == ["a", "b", "a"]
    assert list(found.column("split").values()) == ["train", "test", "test"]


def test_a_misspelt_vertex_split_is_refused_with_its_row(read):
    with pytest.raises(UsageError, match=r"'test\.' cannot name a split.*row 3"):
        read("TRAIN,cat/1.jpg,a\nTEST,cat/2.jpg,b\nTEST.,dog/3.jpg,a\n")


def test_the_label_pattern_reads_the_label_column_or_else_the_key(read):
    assert labels(read(listed("path,label", "n01 4 5", "n02 6"), label_pattern=r"^(\S+)")) == [
        "n01",
        "n02",
    ]
    assert labels(read("cat/1\ndog/3\n", "a.txt", label_pattern="^(.)")) == ["c", "d"]
    with pytest.raises(UsageError, match="matches no key; the first is 'cat/1"):
        read("cat/1\n", "a.txt", label_pattern="(x)")


def test_folders_can_label_a_list_of_ids(read):
    found = read("cat/1\ndog/3\ndog/9\n", "a.txt", labels="top")
    assert found.column("label") == {"cat/1.jpg": "cat", "dog/3.jpg": "dog", "dog/9": "dog"}


def test_no_label_is_a_fault_only_in_a_labelled_split(read):
    found = read(listed("path,label,split", "a,Train", ",train", ",TEST"))
    assert list(found.column("split").values()) == ["train", "train", "test"]
    assert list(found.column("reason").values()) == [None, "no_label", None]
    assert "row 3 of list.csv" in found.rows["cat/2.jpg"]["detail"]
    assert "row 3 of list.csv" in found.warnings[0]


def test_rows_without_a_split_train_unless_no_row_has_one(read):
    found = read(listed("path,label,split", "a,training", "a,UNASSIGNED", "a,test"))
    assert list(found.column("split").values()) == ["training", "training", "test"]
    assert "1 row without a split" in found.warnings[0]
    assert "split" not in read(listed("path,split", "UNASSIGNED", "")).table.column_names


def test_a_bad_split_name_is_refused_with_its_row(read):
    text = listed("path,split", "train", "../x")
    with pytest.raises(UsageError, match=r"row 3 .*--split-column none"):
        read(text)
    assert read(text, split_column="none").meta == {"split": "string"}


def test_a_vague_column_name_is_the_split_only_if_it_holds_splits(read):
    assert "split" in read(listed("path,subset", "train", "val")).table.column_names
    assert read(listed("path,subset", "indoor", "val")).meta == {"subset": "string"}


def test_a_list_named_for_another_split_does_not_join_train_in_silence(read):
    assert "--split-name" in read(listed("path,label", "a"), "val.csv").warnings[0]
    assert not read(listed("path,label", "a"), "val.csv", split_name="val").warnings


def test_groups_are_text_and_a_blank_one_stands_alone(read):
    found = read(listed("path,label,Patient", "a,12.0", "a,12", "a,"), group_column="patient")
    assert list(found.column("group").values()) == ["12", "12", "dog/3.jpg"]


def test_meta_columns_chooses(read):
    text = listed("path,label,a,b", "x,1,2")
    assert read(text, meta_columns="B,label").meta == {"b": "int", "label": "string"}
    assert read(text, meta_columns="none").meta == read(text, meta_columns="").meta == {}


def test_identical_repeats_collapse_however_the_path_is_spelled(read):
    found = read("path,label,x\ncat/1.jpg,3,nan\n./cat/1.jpg,3.0,nan\ncat\\1,3,nan\n")
    assert found.table["key"].to_pylist() == ["cat/1.jpg"]


@pytest.mark.parametrize(
    ("again", "column"), [("b,train,1", "label"), ("a,val,1", "split"), ("a,train,", "x")]
)
def test_a_key_with_two_values_is_refused_with_both_rows(read, again, column):
    text = listed("path,label,split,x", "a,train,1", "a,train,1") + f"cat/1,{again}\n"
    with pytest.raises(ShardkitError, match=f"cat/1.jpg .* its {column} .*row 2 .*row 4 "):
        read(text)


def test_rows_without_a_path_are_reported(read):
    found = read("path,label\ncat/1.jpg,a\n,b\n")
    assert (list(found.rows), "row 3" in found.warnings[0]) == (["cat/1.jpg"], True)


@pytest.mark.parametrize("root_given", [False, True])
def test_hugging_face_metadata_is_relative_to_its_split_folder(source, inventory, root_given):
    write_tree(
        source,
        {
            "train/0.jpg": b"1",
            "test/0.jpg": b"22",
            "train/metadata.csv": b"file_name,text\n0.jpg,one\n",
            "test/metadata.jsonl": b'{"file_name":"0.jpg","text":"two"}\n',
        },
    )
    found = inventory(*source.glob("*/metadata.*"), image_root=source if root_given else None)
    assert found.column("split") == {"train/0.jpg": "train", "test/0.jpg": "test"}
    assert found.column("meta/text") == {"train/0.jpg": "one", "test/0.jpg": "two"}
