"""Archives and files of records, written by the standard library, by Arrow, or here."""

import gzip
import io
import json
import struct
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
from google_crc32c import value as crc32c


def items(files):
    return files.items() if isinstance(files, dict) else files


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in items(files):
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files, mode="w", **options):
    """A value is a file's bytes, or the fields of another kind of member."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as archive:
        for name, data in items(files):
            info = tarfile.TarInfo(name)
            for field, value in (data if isinstance(data, dict) else {"size": len(data)}).items():
                setattr(info, field, value)
            archive.addfile(info, None if isinstance(data, dict) else io.BytesIO(data))
    return buffer.getvalue()


def archived(name, files):
    if name.endswith(".zip"):
        return zipped(files)
    return tarred(files, "w" if name.endswith(".tar") else f"w:{name.rpartition('.')[2]}")


def hugging_face(rows, **class_names):
    table = pa.Table.from_pylist(rows)
    features = {name: {"names": its, "_type": "ClassLabel"} for name, its in class_names.items()}
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    buffer = io.BytesIO()
    pq.write_table(table, buffer, row_group_size=5)
    return buffer.getvalue()


def _varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _feature(value):
    values = value if isinstance(value, list) else [value]
    if all(isinstance(one, int) for one in values):
        return _field(3, _field(1, b"".join(map(_varint, values))))
    if isinstance(values[0], float):
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(1, b"".join(_field(1, v if isinstance(v, bytes) else v.encode()) for v in values))


def example(features):
    entries = (_field(1, name.encode()) + _field(2, _feature(v)) for name, v in features.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def tfrecords(records, compressed=False):
    """Each record is a dict of features, or the bytes of one that is encoded already."""

    def checked(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    payloads = [example(one) if isinstance(one, dict) else one for one in records]
    data = b"".join(checked(struct.pack("<Q", len(p))) + checked(p) for p in payloads)
    return gzip.compress(data) if compressed else data
