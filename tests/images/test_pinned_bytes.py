"""`repair` rebuilds a shard from its sources, so a file that was packed must keep its bytes.

pinned.json holds what release 1.0.0 made of each file in pinned/, and the versions that it used.
The sources are stored because Pillow's encoders change too. Never update a pin to pass this test:
a difference means that existing datasets cannot be repaired with this code or these codecs.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shardkit.images import Accepted, ImageRules, codec_versions, judge
from tests.support.awkward import encode

HERE = Path(__file__).parent
PINS = json.loads((HERE / "pinned.json").read_text())
RULES = {
    "default": {},
    "header": {"check": "header"},
    "salvage": {"salvage": True},
    "keep": {"orientation": "keep", "resize": 33},
    "small": {"resize": 9, "salvage": True},
    "medium": {"resize": 20, "quality": 80},
    "large": {"resize": 60},
    "larger": {"resize": 200},
}


def source(name):
    if name != "large.bmp":
        return (HERE / "pinned" / name).read_bytes()
    # Large enough for the resampler to work a plane at a time, and too large to store.
    y, x, channel = np.ogrid[:1100, :1301, :3]
    return encode(Image.fromarray((x * x // 97 + y * (channel + 1)).astype(np.uint8)), "BMP")


def outcome(data, rules):
    verdict = judge(data, ImageRules(**RULES[rules]))
    if not isinstance(verdict, Accepted):
        return None
    digest = hashlib.sha256(verdict.data).hexdigest()[:16]
    return f"{digest} {verdict.width}x{verdict.height}x{verdict.channels} {verdict.note}"


@pytest.mark.parametrize("name", PINS["files"])
def test_a_file_gives_the_bytes_that_the_first_release_gave(name):
    data, pinned = source(name), PINS["files"][name]
    made = {rules: outcome(data, rules) for rules in pinned}
    assert made == pinned, f"pinned with {PINS['codecs']}, made with {codec_versions()}"
