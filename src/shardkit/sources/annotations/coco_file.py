"""One COCO JSON file, parsed and checked: its images, and the objects and captions of each.

Polygons are most of such a file, and are stored as they are written. So they are cut out as text
before the rest is parsed, which saves making a Python number of each coordinate.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError
from shardkit.sources.base import check_count
from shardkit.text import counted

Entry = dict[str, Any]  # an item of `images` or `annotations`, with the fields that the file has
Text = bytes | memoryview

CATEGORY = "category, by name"  # a field that each object gains, and that no file would have

_START = re.compile(rb"\s*\{")
_IMAGES = re.compile(rb'"images"\s*:\s*\[\s*[{\]]')
_POLYGONS = re.compile(rb'"segmentation"\s*:\s*(\[\s*\[[-+.,0-9eE \t\r\n\[\]]*\])(?=\s*(}|,\s*"))')
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"
_POLYGON = rf"\[({_NUMBER}(,{_NUMBER})*)?\]"
_CUT_OUT = "segmentation, cut out"  # stands for `segmentation`: a position in the list of polygons
_STAND_IN = f'"{_CUT_OUT}":%d'.encode()
_BATCH = 16_384


@dataclass
class Image:
    name: str  # its path, as the file has it
    fields: Entry
    # An object's `segmentation` is JSON text. The lists are None if the file has no objects at
    # all, or no captions.
    objects: list[Entry] | None = None
    captions: list[str] | None = None


@dataclass
class CocoFile:
    name: str
    images: list[Image]
    classes: list[str]  # in the order of their ids
    is_empty: bool  # its `annotations` are [], as in a file of negatives and in some test sets
    warnings: list[str] = field(default_factory=list)


def parse(name: str, data: Text, encoding: str | None) -> CocoFile | None:
    """Return None if the data is something other than COCO, such as a list in JSON."""
    try:
        if (codec := encoding or json.detect_encoding(bytes(data[:4]))) != "utf-8":
            data = str(data, codec).removeprefix("\ufeff").encode()
        if not _may_be_coco(data):
            return None
        rest, polygons = _without_polygons(data)
        document = json.loads(rest)
        if len(polygons) != _cut_from_annotations(document):  # some were inside other fields
            document = json.loads(bytes(data))
    except UnicodeError:
        if not _may_be_coco(data):
            return None
        raise ShardkitError(f"{name} is not {encoding or 'UTF-8'}. Give --encoding.") from None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines
            return None
        near = error.doc[max(error.pos - 40, 0) : error.pos + 20]
        raise _fault(name, f"is cut short or is no valid JSON: {error.msg} near {near!r}") from None
    except (ValueError, RecursionError):
        raise _fault(name, "has a number that is too long, or is nested too deeply") from None
    if not isinstance(document.get("images"), list):
        return None
    if not (document["images"] or "annotations" in document):  # one row of a list, with no images
        return None
    return _read(name, document, polygons)


def _may_be_coco(data: Text) -> bool:
    return bool(_START.match(data) and _IMAGES.search(data))


def _fault(name: str, problem: str) -> ShardkitError:
    return ShardkitError(f"{name} {problem}. Correct the file, or export it again.")


def _without_polygons(data: Text) -> tuple[bytes, list[bytes]]:
    polygons: list[bytes] = []

    def cut(match: re.Match[bytes]) -> bytes:
        polygons.append(match[1].translate(None, b" \t\r\n"))
        return _STAND_IN % (len(polygons) - 1)

    rest = _POLYGONS.sub(cut, data)
    for start in range(0, len(polygons), _BATCH):
        texts = pa.array(polygons[start : start + _BATCH], pa.large_binary())
        usual = pc.match_substring_regex(texts, rf"^\[{_POLYGON}(,{_POLYGON})*\]$")
        for text in texts.filter(pc.invert(usual)).to_pylist():
            json.loads(text)  # raises unless it is JSON of another shape, which is kept too
    return rest, polygons


def _cut_from_annotations(document: Entry) -> int:
    entries = document.get("annotations")
    entries = entries if isinstance(entries, list) else []
    return sum(isinstance(entry, dict) and _CUT_OUT in entry for entry in entries)


def _read(name: str, document: Entry, polygons: Sequence[bytes]) -> CocoFile:
    found = CocoFile(name, [], [], is_empty=document.get("annotations") == [])
    by_id: dict[str, Image] = {}
    check_count(len(document["images"]))
    for entry in _entries(name, document, "images", "id"):
        image = Image(_path_of(name, entry), entry)
        if by_id.setdefault(_id(entry["id"]), image) is not image:
            raise _fault(name, f"has two images with the id {entry['id']!r}")
        found.images.append(image)
    categories = _categories(found, document)
    objects: dict[str, list[Entry]] = {}
    captions: dict[str, list[str]] = {}
    for entry in _annotations(name, document):
        owner = _id(entry.pop("image_id"))
        if "category_id" in entry:
            objects.setdefault(owner, []).append(_object(name, entry, categories, polygons))
        elif isinstance(entry.get("caption"), str):
            captions.setdefault(owner, []).append(entry["caption"])
        else:
            raise _fault(name, f"has an annotation with no category_id or caption: {entry!r:.200}")
    for number, image in by_id.items():
        image.objects = objects.get(number, []) if objects else None
        image.captions = captions.get(number, []) if captions else None
    if strays := sorted((objects.keys() | captions.keys()) - by_id.keys()):
        problem = f"has annotations for {counted(len(strays), 'image id')} not among its images"
        if by_id.keys().isdisjoint([*objects, *captions]):
            raise _fault(name, f"{problem}, such as {strays[0]}, and for no other")
        found.warnings.append(f"{name} {problem}, such as {strays[0]}. They are left out.")
    return found


def _entries(name: str, document: Entry, part: str, *needed: str) -> Iterator[Entry]:
    entries = document.get(part) or []
    if not isinstance(entries, list):
        raise _fault(name, f"has no list as its {part}")
    for entry in entries:
        for key in needed:
            if not isinstance(entry, dict) or entry.get(key) is None:
                raise _fault(name, f"has one of its {part} without {key}: {entry!r:.200}")
        yield entry


def _annotations(name: str, document: Entry) -> Iterator[Entry]:
    """A panoptic file has one annotation for each image, with the objects inside."""
    for entry in _entries(name, document, "annotations", "image_id"):
        if "segments_info" not in entry:
            yield entry
            continue
        for segment in _entries(name, entry, "segments_info", "category_id"):
            yield segment | {"image_id": entry["image_id"]}


def _id(value: Any) -> str:
    """Return one spelling for 7, 7.0 and "7"."""
    return str(int(value) if type(value) is float and value.is_integer() else value)


def _path_of(name: str, image: Entry) -> str:
    if isinstance(path := image.pop("file_name", None), str) and path.strip():
        return path
    if isinstance(url := image.get("coco_url"), str):  # LVIS has only this
        return "/".join(url.split("/")[-2:])
    raise _fault(name, f"has an image without file_name: {image!r:.200}")


def _categories(found: CocoFile, document: Entry) -> dict[str, str]:
    """Return the names by id, and note them in `found`."""
    names: dict[str, str] = {}
    for entry in _entries(found.name, document, "categories", "id", "name"):
        if names.setdefault(_id(entry["id"]), str(entry["name"])) != str(entry["name"]):
            raise _fault(found.name, f"has two categories with the id {entry['id']!r}")
    numbered = all(re.fullmatch("-?[0-9]{1,18}", number) for number in names)
    ordered = [names[number] for number in (sorted(names, key=int) if numbered else names)]
    found.classes = list(dict.fromkeys(ordered))
    if len(found.classes) < len(ordered):
        twice = next(name for name in found.classes if ordered.count(name) > 1)
        found.warnings.append(
            f"{found.name} has several categories named {twice!r}. They are one class, and "
            "category_ids tells their boxes apart."
        )
    return names


def _object(
    name: str, entry: Entry, categories: dict[str, str], polygons: Sequence[bytes]
) -> Entry:
    def fault(problem: str) -> ShardkitError:
        return _fault(name, f"has an annotation, with the id {entry.get('id')!r}, {problem}")

    if (category := categories.get(_id(entry["category_id"]))) is None:
        raise fault(f"whose category_id {entry['category_id']!r} is not among the categories")
    entry[CATEGORY] = category
    if box := entry.get("bbox"):
        if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box))):
            raise fault(f"whose bbox {box!r:.80} is not the four numbers x, y, width and height")
        if box[2] < 0 or box[3] < 0:
            raise fault(f"whose bbox {box!r:.80} has a negative width or height")
    if entry.get("area") is not None and not _is_number(entry["area"]):
        raise fault(f"whose area {entry['area']!r:.80} is no number")
    if entry.get("iscrowd") not in (None, 0, 1):
        raise fault(f"whose iscrowd {entry['iscrowd']!r:.80} is not 0 or 1")
    if _CUT_OUT in entry:
        entry["segmentation"] = polygons[entry.pop(_CUT_OUT)]
    elif segment := entry.pop("segmentation", None):
        entry["segmentation"] = json.dumps(segment, separators=(",", ":")).encode()
    return entry


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and -1e18 < value < 1e18
