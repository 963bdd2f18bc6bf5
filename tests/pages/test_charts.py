from xml.etree import ElementTree

import matplotlib
import pytest

from shardkit.pages import charts

NAMES = ["<script>a()</script>", r"$\frac{$ & $x^2$", "猫 بومة", "_hidden", '"quoted"']
POINTS = {name: ([1, 2, 4], [3, 1, 2]) for name in NAMES}


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    "draw",
    [
        lambda title: charts.bars(NAMES, range(5), title=title),
        lambda title: charts.grouped_bars(["a"], {name: [1] for name in NAMES}, title=title),
        lambda title: charts.lines(POINTS, title=title, log_x=True),
        lambda title: charts.scatter(POINTS, title=title),
    ],
)
def test_names_stay_text(draw):
    svg = draw('"><script>')
    assert set(NAMES) <= set(texts(svg))
    assert ElementTree.fromstring(svg).get("aria-label") == '"><script>'


def test_control_characters_are_spelled_out_and_long_names_keep_both_ends():
    found = texts(charts.bars(["a\x00\udce9", "start" + "x" * 500 + "end"], [1, 2], title=""))
    assert r"a\x00\udce9" in found
    assert "startxxxxxx…xxxxxxxxxend" in found


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_charts_of_nothing_are_drawn():
    for svg in (
        charts.bars([], [], title="", x_label="x"),
        charts.bars(["a"], [0], title="", x_label="x"),
        charts.lines({}, title="", x_label="x"),
        charts.scatter({"": ([], [])}, title="", x_label="x"),
        charts.histogram([0, 1], [0], title="", x_label="x"),
    ):
        assert "x" in texts(svg)


def test_the_callers_matplotlib_settings_neither_count_nor_change():
    def draw():
        return charts.histogram([1e3, 1e4, 1e5], [4, 7], title="", log_x=True)

    plain = draw()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 40}):
        assert draw() == plain
        assert matplotlib.rcParams["font.size"] == 40
    assert "10k" in texts(plain)
