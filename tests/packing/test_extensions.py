"""AVIF, HEIC and Netpbm files: taken where they are all there is, and otherwise by a flag."""

import io
import re

import pytest
from PIL import Image

import shardkit
from shardkit.format.manifest import Manifest
from tests.support import inline
from tests.support.sources import jpeg, write_tree

RARE = ["avif", "heic", "HEIF", "ppm", "pgm", "pbm", "pnm"]


def avif():
    buffer = io.BytesIO()
    Image.new("RGB", (16, 16), "teal").save(buffer, "AVIF")
    return buffer.getvalue()


def advised(summary):
    (flag,) = re.findall(r"--extensions ([\w,]+)", " ".join(summary.warnings))
    return flag


@pytest.mark.parametrize("given", ["", "*/*"])
def test_a_folder_of_rare_formats_is_taken(source, dest, given):
    # Only the names matter here: a file's format is told from its content.
    names = [f"{'ab'[n % 2]}/1.{extension}" for n, extension in enumerate(RARE)]
    write_tree(source, [*names, "a/notes.txt", "a/.hidden.jpg"])
    summary = inline.pack(source / given, dest)
    assert inline.contents(dest) == {"train": {name: name[0] for name in names}}
    assert (summary.ignored, summary.warnings) == ({".txt": 1, "hidden": 1}, [])


def test_among_other_images_they_are_left_and_the_advice_takes_them(source, dest):
    write_tree(source, {"a/1.jpg": jpeg(1), "b/1.jpg": jpeg(2), "c/1.AVIF": avif()})
    write_tree(source, ["a/2.ppm"])
    summary = inline.pack(source, dest)
    assert (summary.classes, summary.ignored) == (["a", "b"], {".avif": 1, ".ppm": 1})
    assert inline.pack(source, dest).status == "up_to_date"
    assert inline.pack(source, dest, append=True).status == "up_to_date"
    more = inline.pack(source, dest, append=True, extensions=advised(summary))
    assert (more.packed, more.ignored, more.warnings) == (2, {}, [])
    assert inline.contents(dest)["train"]["c/1.AVIF"] == "c"


def test_the_advice_keeps_the_extensions_that_were_given(source, dest):
    write_tree(source, ["1.jpg", "2.heic", "3.ppm", "4.scan"])
    summary = inline.pack(source, dest, extensions=".HEIC, scan")
    assert (summary.packed, advised(summary)) == (3, "heic,ppm,scan")


def test_ids_find_rare_formats_where_they_find_nothing_else(source, dest):
    write_tree(source, ["1.ppm", "2.ppm", "cover.jpg"])
    (source / "list.csv").write_text("id,label\n1,a\n2,b\n")
    inline.pack(source / "list.csv", dest)
    assert inline.contents(dest) == {"train": {"1.ppm": "a", "2.ppm": "b"}}


def test_an_id_keeps_its_usual_image_and_the_advice_finds_the_others(source, dest, tmp_path):
    write_tree(source, ["1.jpg", "1.heic", "2.heic"])
    (source / "list.csv").write_text("id,label\n1,a\n2,b\n")
    summary = inline.pack(source / "list.csv", dest)
    assert inline.contents(dest) == {"train": {"1.jpg": "a"}}
    inline.pack(source / "list.csv", tmp_path / "all", extensions=advised(summary))
    assert inline.contents(tmp_path / "all") == {"train": {"1.jpg": "a", "2.heic": "b"}}


def test_an_extension_is_a_word(source, dest):
    with pytest.raises(shardkit.UsageError, match="such as avif,ppm"):
        inline.pack(source, dest, extensions="*.avif")


@pytest.mark.parametrize("listed", [False, True])
def test_what_was_taken_unasked_is_still_taken_once_a_jpeg_comes(source, dest, listed):
    def grow(*names, **options):
        write_tree(source, names)
        ids = "".join(f"{path.stem},a\n" for path in source.glob("?.*"))
        (source / "list.csv").write_text(f"id,label\n{ids}")
        return inline.pack(source / ("list.csv" * listed), dest, **options)

    grow("1.ppm", "2.PPM")
    assert grow("3.ppm", "4.jpg", append=True).packed == 2
    assert grow().status == "up_to_date"
    # An append by release 1.0 does not hand the option on.
    manifest = Manifest.decode((dest / "manifest.json").read_bytes(), "")
    del manifest.commits[-1].options["extensions"]
    (dest / "manifest.json").write_bytes(manifest.encode())
    assert grow("5.ppm", append=True).packed == 1
