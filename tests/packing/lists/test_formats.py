import datetime
import gzip
import io
import json
import pickle
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardkit.errors import ShardkitError
from shardkit.options import PackOptions
from shardkit.sources import base
from shardkit.sources.lists import is_list_name
from shardkit.sources.lists.source import ListSource
from tests.support.sources import write_tree

ROWS = [
    {"path": "cat/1.jpg", "label": "cat", "note": "a, b", "score": 0.5},
    {"path": "cat/2.jpg", "label": "cat", "note": "café", "score": 2.0},
    {"path": "dog/3.jpg", "label": "dog", "note": None, "score": None},
]
CLEAN = 'path,label,note,score\ncat/1.jpg,cat,"a, b",0.5\ncat/2.jpg,cat,café,2\ndog/3.jpg,dog,,\n'
SEMICOLONS = CLEAN.replace(",", ";").replace('"a; b"', "a, b")
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
LABELS = {row["path"]: row["label"] for row in ROWS}


def parquet(table):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, buffer)
    return buffer.getvalue()


SPELLINGS = {
    "clean.csv": CLEAN,
    "capitals.CSV": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "tabs.txt": SEMICOLONS.replace(";", "\t"),
    "commas.txt": CLEAN,
    "spaced.csv": CLEAN.replace(",", ", ").replace("a,  b", "a, b"),
    "header.csv": CLEAN.replace("path,label,note,score", " Path ,LABEL,Note ,Score"),
    "blank-rows.csv": CLEAN.replace("\ndog", "\n\n,,,\n  \ndog") + "\n\n",
    "title.csv": "Image list,,,\n\n" + CLEAN,
    "details.csv": 'Name,survey\nNote,"two\nlines"\n\n' + CLEAN,
    "trailing-separator.csv": CLEAN.replace("\n", ",\n"),
    "short-rows.csv": CLEAN.replace("dog,,", "dog"),
    "joined.csv": CLEAN + CLEAN,
    "pandas.csv": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "rows.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "blank-lines.json": JSONL.replace("\n", "\r\n\r\n"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS, indent=1),
    "rows.parquet": parquet(ROWS),
    "zipped.parquet.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_to_save_a_list_gives_the_same_inventory(read, name):
    found = read(SPELLINGS[name], name)
    assert is_list_name(name)
    assert found.meta == {"note": "string", "score": "float"}
    assert found.column("label") == LABELS
    for column in ("note", "score"):
        assert found.column(f"meta/{column}") == {row["path"]: row[column] for row in ROWS}
    assert set(found.column("size").values()) == {5}
    assert ["fewer cells" in w for w in found.warnings] == [True] * (name == "short-rows.csv")


def test_asking_about_a_name_loads_no_reader():
    code = (
        "import sys; from shardkit.sources.lists import is_list_name as f;"
        "print(f('csv'), f('a.jpg.gz'), f('a.Tsv.GZ'), 'pyarrow.csv' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False False True False\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["clean.csv", "rows.jsonl"])
def test_other_encodings_need_their_flag(read, name, encoding):
    data = SPELLINGS[name].replace("\\u00e9", "é").encode(encoding)
    with pytest.raises(ShardkitError, match=r"not UTF-8 text.*--encoding"):
        read(data, name)
    assert read(data, name, encoding=encoding).rows["cat/2.jpg"]["meta/note"] == "café"


@pytest.mark.parametrize(
    ("name", "row", "last"),
    [
        ("a.csv", b"cat/1.jpg,cat\n", b"dog/3.jpg,\xe9\n"),
        ("a.txt", b"cat/1.jpg cat\n", b"dog/3.jpg \xe9\n"),
        ("a.jsonl", b'{"path":"cat/1.jpg"}\n', b'{"path":"\xe9"}\n'),
    ],
)
def test_a_bad_byte_is_found_past_the_first_megabyte(read, name, row, last):
    with pytest.raises(ShardkitError, match="--encoding"):
        read(row * 80_000 + last, name)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("cat/1.jpg\nmy cats/a b.jpg\n", [None, None]),
        ('"cat/1.jpg"\r\n"my cats/a b.jpg" \r\n', [None, None]),
        ("cat/1\nmy cats/a b\n", [None, None]),
        ("cat/1.jpg 0\nmy cats/a b.jpg  1\n", ["0", "1"]),
        ("# made by hand\npath label\ncat/1 0\nmy cats/a b 1\n", ["0", "1"]),
        ("cat/1.jpg tabby\nmy cats/a b.jpg Maine coon\n", ["tabby", "Maine coon"]),
        ("cat/1.jpg\ttabby\nmy cats/a b.jpg\tMaine coon\n", ["tabby", "Maine coon"]),
        ("cat/1.jpg cat, tabby\nmy cats/a b.jpg lion, big\n", ["cat, tabby", "lion, big"]),
    ],
)
def test_text_lists_divide_path_from_label_despite_spaces(read, images, text, labels):
    write_tree(images, {"my cats/a b.jpg": b"x"})
    found = read(text, "list.txt")
    assert found.column("label") == dict(zip(["cat/1.jpg", "my cats/a b.jpg"], labels, strict=True))
    assert "reason" not in found.table.column_names


@pytest.mark.parametrize(
    ("name", "text", "row"),
    [
        ("a.csv", "Title\n\npath,label\ncat/1.jpg,cat\n\ngone.jpg,dog\n", 6),
        ("a.csv", "\r\n\r\npath,label\r\ncat/1.jpg,cat\r\n,\r\n\r\ngone.jpg,dog\r\n", 7),
        ("a.csv", 'path,label,note\ncat/1.jpg,cat,"two\nlines"\ngone.jpg,dog,\n', 3),
        ("a.txt", "cat/1.jpg\n\ngone.jpg\n", 3),
        ("a.jsonl", '{"path":"cat/1.jpg"}\n{"path":"gone.jpg"}', 2),
        ("a.jsonl", '{"path":"cat/1.jpg"}\n\n{"path":"gone.jpg"}\n', 3),
    ],
)
def test_rows_are_numbered_as_a_spreadsheet_or_editor_shows_them(read, name, text, row):
    found = read(text, name)
    assert found.column("reason") == {"cat/1.jpg": None, "gone.jpg": "missing"}
    assert f"row {row} of {name}" in found.rows["gone.jpg"]["detail"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows in a.csv"),
        ("a.csv", "path,label\n", "no rows in a.csv"),
        ("a.txt", "\n", "no rows in a.txt"),
        ("a.jsonl", "", "no rows in a.jsonl"),
        ("a.csv", 'path,label\ncat/1.jpg,"cat\ncat/2.jpg,cat\n', "Row 2 of a.csv has a quote"),
        ("a.csv", "path,label\ncat/1.jpg,cat\ncat/2.jpg,a,b\n", "Row 3 of a.csv has 3 cells"),
        ("a.csv", "path,label,Label\ncat/1.jpg,a,b\n", "two columns named 'label'"),
        ("a.csv", "path,label\n,cat\n", "'path' of a.csv is empty"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-20], "cut short"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-14], "cut short"),
        ("a.jsonl", '{"path": "cat', "JSON Lines: Unterminated string\\. Give"),
        ("a.parquet", parquet(ROWS)[:-9], "cut short"),
        ("a.jsonl", JSONL[:-9], "Row 3 of a.jsonl is not JSON Lines"),
        ("a.json", json.dumps(list(LABELS)), "Row 1 .* not an object"),
        ("a.json", json.dumps(ROWS, indent=1)[:-9], "Row 1[0-9] of a.json is not JSON"),
        ("a.parquet", parquet([{"path": "cat/1.jpg", "raw": b"x"}]), "'raw'.*--meta-columns"),
        ("a.parquet", parquet([{"image": {"bytes": b"x"}, "label": 1}]), "holds the images"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_broken_list_is_refused_with_its_fault(read, name, content, message):
    with pytest.raises(ShardkitError, match=message):
        read(content, name)


def test_quotes_in_unquoted_tsv_are_kept(read):
    found = read('path\tnote\ncat/1.jpg\t"Hi" she said\ncat/2.jpg\t"open\n', "a.tsv")
    assert list(found.column("meta/note").values()) == ['"Hi" she said', '"open']


@pytest.mark.parametrize("name", ["clean.csv", "short-rows.csv", "rows.jsonl", "rows.parquet"])
def test_too_many_rows_are_refused(read, monkeypatch, name):
    monkeypatch.setattr(base, "MAX_IMAGES", 2)
    with pytest.raises(ShardkitError, match="more than 2 images"):
        read(SPELLINGS[name], name)


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["7", "-12", ""], "int", [7, -12, None]),
        (["007", "12", "3"], "string", ["007", "12", "3"]),
        (["1", "0.25", "1e-05"], "float", [1.0, 0.25, 1e-05]),
        (["TRUE", "false", ""], "bool", [True, False, None]),
        (["9223372036854775807", "1", "2"], "int", [2**63 - 1, 1, 2]),
        (["9223372036854775808", "1", "2"], "string", ["9223372036854775808", "1", "2"]),
        (["9007199254740993", "0.5", "1"], "string", ["9007199254740993", "0.5", "1"]),
        (["12e34", "1", "2"], "string", ["12e34", "1", "2"]),
        (["+4912", "1", "2"], "string", ["+4912", "1", "2"]),
        (["NA", " x ", "2026-01-02"], "string", ["NA", " x ", "2026-01-02"]),
    ],
)
def test_csv_text_gets_a_type_only_if_nothing_is_lost(read, cells, kind, values):
    found = read("path,x\n" + "".join(f"{p},{c}\n" for p, c in zip(LABELS, cells, strict=True)))
    assert (found.meta, list(found.column("meta/x").values())) == ({"x": kind}, values)


def test_numbers_that_stay_text_are_pointed_out(read):
    found = read("path;label;x\ncat/1.jpg;cat;1\ncat/2.jpg;cat;0,5\n")
    assert "'0,5' in row 3" in found.warnings[0]


@pytest.mark.parametrize("gap", ["\n", "\n\n"], ids=["regular", "irregular"])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["007", "2026-01-02 03:04:05", 'a"\n'], "string"),
        ([1, 2.5, None], "float"),
        ([True, None, False], "bool"),
        ([["a", 'b",'], [], None], "list<string>"),
        ([[1, 2], [], [3]], "list<int>"),
        ([[1, 2], [0.5], []], "list<float>"),
        ([[[1, 2], [3, 4]], [], None], "json"),
        ([[1, None], [2], []], "json"),
        ([{"a": 1}, {"b": "x"}, None], "json"),
        ([1, "1", True], "json"),
        ([2**70, 1, 2], "json"),
    ],
)
def test_json_values_come_back_as_written(read, values, kind, gap):
    lines = (json.dumps({"path": p, "x": x}) for p, x in zip(LABELS, values, strict=True))
    found = read(gap.join(lines), "a.jsonl")
    stored = list(found.column("meta/x").values())
    assert found.meta == {"x": kind}
    assert [json.loads(x) if x and kind == "json" else x for x in stored] == values


def test_json_fields_and_types_may_change_after_the_first_lines(read):
    lines = [json.dumps({"path": f"gone/{n}.jpg", "x": n}) for n in range(300)]
    found = read("\n".join([*lines, '{"path":"cat/1.jpg","x":0.5,"y":"z"}']), "a.jsonl")
    assert found.meta == {"x": "float", "y": "string"}


def test_parquet_types_map_to_meta(read):
    table = pa.table(
        {
            "path": ["cat/1.jpg"],
            "label": pa.array(["cat"]).dictionary_encode(),
            "box": pa.array([[1, 2]], pa.list_(pa.int16(), 2)),
            "day": [datetime.date(2026, 1, 2)],
            "nested": [{"a": [1.5]}],
        }
    )
    row = read(parquet(table), "a.parquet").rows["cat/1.jpg"]
    assert (row["label"], row["meta/box"], row["meta/day"]) == ("cat", [1, 2], "2026-01-02")
    assert json.loads(row["meta/nested"]) == {"a": [1.5]}


def test_a_column_that_the_dataset_has_keeps_its_name_and_type(read):
    text = "path,Code,x\ncat/1.jpg,7,1\ncat/2.jpg,8,2.5\n"
    found = read(text, known_meta={"Code": "string", "x": "float"})
    assert found.column("meta/Code") == {"cat/1.jpg": "7", "cat/2.jpg": "8"}
    with pytest.raises(ShardkitError, match=r"'x' as int, but row 3 of list.csv has '2.5'"):
        read(text, known_meta={"x": "int"})


def test_several_files_are_one_list(images, inventory):
    parts = {
        "0.csv": b"path,label,code\n",
        "1.csv": b"path,label,code\ncat/1.jpg,cat,7\n",
        "2.csv": b"Code;Path;Label\n007;cat/2.jpg;cat\n",
        "3.jsonl": b'{"path":"dog/3.jpg","label":"dog"}\n{"path":"gone.jpg"}\n',
    }
    write_tree(images, parts)
    found = inventory(*(images / name for name in parts))
    assert list(found.column("meta/code").values()) == ["7", "007", None, None]
    assert found.column("label") == LABELS | {"gone.jpg": None}
    assert "row 2 of 3.jsonl" in found.rows["gone.jpg"]["detail"]


def test_the_signature_follows_content_and_not_time(images):
    def signature(text):
        (images / "a.csv").write_text(text)
        return ListSource([str(images / "a.csv")], PackOptions()).signature()

    assert signature(CLEAN) == signature(CLEAN) != signature(CLEAN.replace("dog,", "owl,"))


def test_a_source_travels_without_its_rows(images):
    names = ["cat/1.jpg", *(f"cat/gone-{n}.jpg" for n in range(2000))]
    (images / "a.txt").write_text("\n".join(names))
    lists = ListSource([str(images / "a.txt")], PackOptions())
    parts = lists.parts(2)
    sent = pickle.dumps(lists)
    assert len(sent) < 3000
    copy = pickle.loads(sent)
    assert copy.inventory(map(copy.list_part, parts), {}).table["key"].to_pylist() == names
