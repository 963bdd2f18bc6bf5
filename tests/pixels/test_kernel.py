"""The kernel alone, with no Pillow to fall back on, against the Pillow path as its judge."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit.loading.pixels import Target, with_pillow
from shardkit.loading.pixels.compiled import INTERPOLATIONS
from tests.pixels.jpegs import KINDS
from tests.support.awkward import encode, overwrite, picture


def pillows(jpeg, box, mirrored, target):
    out = target.empty(1)[0]
    with_pillow.decode_into(out, jpeg, box, mirrored, target)
    return out


def assert_same_as_pillow(kernels, cases, target):
    """Decode the cases (JPEG, box, flip) as one batch, in which each inherits the last's memory."""
    jpegs, boxes, flips = zip(*cases, strict=True)
    expected = [pillows(*case, target) for case in cases]
    for kernel in kernels:
        out = target.empty(len(cases))
        assert kernel.decode_into(out, jpegs, np.array(boxes), np.array(flips), target) == []
        np.testing.assert_array_equal(out, expected)


@st.composite
def cases(draw):
    size = draw(st.tuples(st.integers(1, 150), st.integers(1, 150)))
    jpeg = KINDS[draw(st.sampled_from(list(KINDS)))](size, draw(st.integers(5, 100)))
    parts = draw(st.sampled_from([1, 2, 97]))  # of a pixel, in which the box is measured
    (left, right), (top, bottom) = (
        sorted(draw(st.sets(st.integers(0, side * parts), min_size=2, max_size=2))) for side in size
    )
    return jpeg, [edge / parts for edge in (left, top, right, bottom)], draw(st.booleans())


targets = st.builds(
    Target,
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    interpolation=st.sampled_from(INTERPOLATIONS),
    exact=st.booleans(),
    channels_first=st.booleans(),
    dtype=st.sampled_from(["uint8", "float16", "float32"]),
    mean=st.just((0.485, 0.456, 0.406)),
    std=st.just((0.229, 0.224, 0.225)),
)


@settings(max_examples=200)
@given(st.lists(cases(), min_size=1, max_size=3), targets)
def test_any_crop_has_the_same_bytes_as_pillows(kernels, batch, target):
    assert_same_as_pillow(kernels, batch, target)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_pillows_bytes_at_every_reduction_and_edge(kernels, kind):
    jpeg = KINDS[kind]((141, 131), 92)
    for reduction in (1, 2, 4, 8):
        side = 8 * reduction + 1
        corners = [(0, 0), (141 - side, 131 - side), *((at, 60 - at) for at in range(15, 34, 3))]
        batch = [(jpeg, (x, y, x + side, y + side), False) for x, y in corners]
        assert_same_as_pillow(kernels, batch, Target(7, 7))


@pytest.mark.parametrize("kind", KINDS)
def test_the_narrowest_images_have_pillows_bytes(kernels, kind):
    sizes = [size for side in range(1, 7) for size in ((side, 17), (17, side))]
    batch = [(KINDS[kind](size, 100), (0, 0, *size), False) for size in sizes]
    assert_same_as_pillow(kernels, batch, Target(17, 17, "nearest"))


def test_steps_of_16_bits_are_read(kernels):
    jpeg = encode(picture(), qtables=[[16] * 32 + [300] * 32])
    assert b"\xff\xdb\x00\x83\x10" in jpeg
    assert_same_as_pillow(kernels, [(jpeg, (0, 0, 160, 120), False)], Target(120, 160))


@pytest.mark.parametrize("kind", ["420", "restarts", "progressive_420"])
def test_a_file_cut_anywhere_is_left_to_pillow_even_if_the_crop_is_whole(kernels, kind):
    jpeg, target = KINDS[kind]((40, 64), 50), Target(4, 4)
    cuts = [jpeg[:length] for length in range(len(jpeg))]
    boxes, flips = np.tile([0.0, 0, 4, 4], (len(cuts), 1)), np.zeros(len(cuts), bool)
    for kernel in kernels:
        left = kernel.decode_into(target.empty(len(cuts)), cuts, boxes, flips, target)
        assert left == list(range(len(cuts)))


@pytest.mark.parametrize("kind", ["420", "own_tables", "restarts", "progressive_restarts"])
def test_a_damaged_file_does_not_change_the_next_ones_pixels(kernels, kind):
    jpeg, box, target = KINDS[kind]((24, 24), 50), (0, 0, 24, 24), Target(9, 9)
    batch = []
    for at, byte in enumerate(jpeg):
        batch += [overwrite(jpeg, at, bytes([byte ^ 1 << at % 8])), jpeg]
    boxes, flips = np.tile(box, (len(batch), 1)), np.zeros(len(batch), bool)
    for kernel in kernels:
        out = target.empty(len(batch))
        left = kernel.decode_into(out, batch, boxes, flips, target)
        assert {row % 2 for row in left} == {0}
        assert (out[1::2] == pillows(jpeg, box, False, target)).all()


def test_arrays_that_the_kernel_would_overrun_are_refused(kernels):
    jpegs, target = [KINDS["420"]((8, 8), 50)] * 2, Target(4, 4, dtype="float32")
    out, boxes, flips = target.empty(2), np.tile([0.0, 0, 8, 8], (2, 1)), np.zeros(2, bool)
    read_only = np.frombuffer(out.tobytes(), out.dtype).reshape(out.shape)
    for wrong in (out[:1], out[::-1], np.empty(out.shape, np.uint8), read_only):
        with pytest.raises(ValueError, match="not 2 contiguous, writable images"):
            kernels[0].decode_into(wrong, jpegs, boxes, flips, target)
    for wrong in ((boxes[:1], flips), (boxes, flips[:1])):
        with pytest.raises(ValueError, match="a box and a flip for each"):
            kernels[0].decode_into(out, jpegs, *wrong, target)
