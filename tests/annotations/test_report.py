"""The contact sheet, in a browser."""

import pytest

import shardkit
from tests.annotations.drawn import instances, picture, saved
from tests.support.browser import DESKTOP, PHONE, browse  # noqa: F401
from tests.support.inline import pack
from tests.support.sources import write_tree

MARKUP = "</title><img src=x onerror=alert(1)>"
# For each picture: its box as shares of the square that holds the image, and its key's lines.
SEEN = """figures => figures.map(figure => {
  const [image, box] = ["img", "rect"].map(name => figure.querySelector(name));
  const square = image.getBoundingClientRect(), drawn = box.getBBox(), m = box.getScreenCTM();
  const place = [m.e + m.a * drawn.x - square.x, m.f + m.d * drawn.y - square.y,
                 m.a * drawn.width, m.d * drawn.height];
  const parts = [...figure.querySelectorAll("code span")].map(s => s.getBoundingClientRect());
  return [place.map(n => n / square.width), box.textContent, parts.map(part => part.height)];
})"""


def test_boxes_are_drawn_on_their_pixels_and_keys_break_between_names(source, dest, browse):  # noqa: F811
    key, box = "train2017/000000391895.jpg", [24, 8, 48, 32]
    write_tree(source, {key: picture(box)})
    document = instances([0], bbox=box)
    document["images"][0]["file_name"], document["categories"][1]["name"] = key, MARKUP
    pack(saved(source / "a.json", document), dest, resize=32)
    shardkit.report(dest, out := dest.with_name("page.html"))
    for width in (DESKTOP, PHONE):
        visit = browse(out, width)
        ((place, category, heights),) = visit.page.eval_on_selector_all("#sheet figure", SEEN)
        # The image is 96 by 64, so it starts 16 of its pixels below the top of its square.
        assert place == pytest.approx([24 / 96, (16 + 8) / 96, 48 / 96, 32 / 96], abs=0.01)
        assert (category, visit.errors, visit.overflows()) == (MARKUP, [], False)
        assert heights[0] == heights[1] < 20  # one line each
        assert visit.page.inner_text("#sheet code") == key
