import json

import google_crc32c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkit.format import example, frames

tf = pytest.importorskip("tensorflow")

TEXT = st.text(max_size=200)
INT = st.integers(-(2**63), 2**63 - 1)
FLOAT = st.floats(allow_nan=False)
VALUES = {
    "string": TEXT,
    "int": INT,
    "float": FLOAT,
    "bool": st.booleans(),
    "list<string>": st.lists(TEXT, max_size=4),
    "list<int>": st.lists(INT, max_size=40),
    "list<float>": st.lists(FLOAT, max_size=40),
}
COLUMNS = st.dictionaries(
    st.text(min_size=1, max_size=140),
    st.one_of(*(st.tuples(st.just(kind), values) for kind, values in VALUES.items())),
    max_size=4,
)
# Around each size at which a varint grows by a byte.
SIZES = st.integers(0, 300) | st.integers(16_200, 16_400) | st.integers(2_097_000, 2_097_200)


def encoded(image, key, shape, label, name, meta=b""):
    tail = example.tail_of(key.encode(), *shape, label, name, meta)
    return example.head_of(len(image), len(tail)) + image + tail


@given(
    st.lists(st.tuples(st.binary(max_size=500), st.binary(max_size=200)), min_size=1), st.binary()
)
def test_frames_are_the_bytes_that_tensorflow_writes(tmp_path_factory, records, earlier):
    path, ends = tmp_path_factory.mktemp("frames") / "some.tfrecord", [0]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for image, tail in records:
            writer.write(example.head_of(len(image), len(tail)) + image + tail)
            writer.flush()
            ends.append(path.stat().st_size)
    images, tails = zip(*records, strict=True)
    data, starts, crcs = frames.enclose(images, tails, google_crc32c.value(earlier))
    assert path.read_bytes() == data
    assert crcs == [google_crc32c.value(earlier + data[:end]) for end in ends[1:]]
    for image, frame, start in zip(images, ends, starts, strict=False):
        assert data[frame + start :].startswith(image)


@given(SIZES, TEXT, st.tuples(*[st.integers(1, 65_500)] * 3), st.integers(-1, 10**6), TEXT)
def test_tensorflow_parses_every_field_of_an_example(size, key, shape, label, name):
    image = b"\xff" * size
    text, number = tf.io.FixedLenFeature([], tf.string), tf.io.FixedLenFeature([], tf.int64)
    expected = {
        "image/encoded": image,
        "image/format": b"JPEG",
        "image/filename": key.encode(),
        "image/width": shape[0],
        "image/height": shape[1],
        "image/channels": shape[2],
        "image/class/label": label,
        "image/class/text": name.encode(),
    }
    spec = {k: text if isinstance(v, bytes) else number for k, v in expected.items()}
    data = encoded(image, key, shape, label, name)
    assert {k: v.numpy() for k, v in tf.io.parse_single_example(data, spec).items()} == expected
    assert tf.train.Example.FromString(data).ByteSize() == len(data)


@given(COLUMNS)
def test_meta_comes_back_exactly_and_protobuf_agrees(columns):
    types = {name: kind for name, (kind, _) in columns.items()}
    values = {name: value for name, (_, value) in columns.items()}
    meta = example.encode_meta(values, types)
    tail = example.tail_of(b"k", 1, 1, 3, 0, "a", meta)
    assert example.decode_meta(tail, types) == values

    features = tf.train.Example.FromString(encoded(b"x", "k", (1, 1, 3), 0, "a", meta)).features
    for name, value in values.items():
        feature = features.feature[f"meta/{name}"]
        items = value if isinstance(value, list) else [value]
        if "string" in types[name]:
            assert [item.decode() for item in feature.bytes_list.value] == items
        elif "float" in types[name]:
            with np.errstate(over="ignore"):
                assert list(feature.float_list.value) == np.float32(items).tolist()
        else:
            assert list(feature.int64_list.value) == items


def test_null_meta_is_absent_and_json_is_parsed():
    types = {"a": "string", "b": "json"}
    meta = example.encode_meta({"a": None, "b": json.dumps({"x": [1, None]})}, types)
    assert example.decode_meta(meta, types) == {"b": {"x": [1, None]}}


@pytest.mark.parametrize(("size", "label"), [(1, -1), (127, 0), (20_000, 300)])
def test_a_frame_gives_back_what_was_put_in(size, label):
    image, meta = b"\xff" * size, example.encode_meta({"n": 1}, {"n": "int"})
    tail = example.tail_of("é/1.jpg".encode(), 640, 48, 3, label, "cat", meta)
    frame = frames.enclose([image], [tail], 0).data
    *fields, start, end = frames.contents_of(frame)
    assert (fields, frame[start:end]) == (["é/1.jpg", label, 640, 48], image)
    assert frames.contents_of(frame.replace(b"image/encoded", b"image/decoded")) is None
    assert frames.contents_of(frame[:40]) is None
