import hashlib
import itertools

import pytest
from google.cloud import storage
from hypothesis import given
from hypothesis import strategies as st

from shardkit.storage.gcs.scan import choose_cuts
from tests.support.gcs_server import Faults
from tests.support.stores import listed

WORDS = ["".join(letters) for letters in itertools.product("cdhosw", "aeiou", "glt")]
SPREADS = {
    "counted": lambda n: f"train/img_{n:08}.jpg",
    "unpadded": lambda n: f"{n}.jpg",
    "hashed": lambda n: hashlib.md5(b"%d" % n).hexdigest(),
    "classes": lambda n: f"{WORDS[n % len(WORDS)]}/{n}.jpg",
    "chinese": lambda n: f"{chr(0x4E00 + n % 40 * 97)}/{n}",
}


@pytest.mark.parametrize("spread", SPREADS)
def test_a_flat_listing_is_divided_and_gives_each_name_once(gcs, cloud, spread):
    names = [SPREADS[spread](number) for number in range(5000)]
    versions = {f"in/{name}": gcs.put("bucket", f"in/{name}", b"") for name in names}
    for outside in ("in", "in.", "in0", "ins/1"):
        gcs.put("bucket", outside, b"")
    gcs.faults = Faults(page_size=100, latency=0.05)
    assert {name: row["version"] for name, row in listed(cloud, "in", 1).items()} == versions
    assert {request.kind for request in gcs.log} == {"list"}
    assert gcs.most_in_flight >= 6
    assert len(gcs.log) < 8 * 50


@pytest.mark.parametrize("parts", [1, 7])
def test_short_and_empty_pages_and_faults_lose_no_name(gcs, cloud, parts):
    for spread, number in itertools.product(SPREADS.values(), range(400)):
        gcs.put("bucket", spread(number), b"")
    gcs.faults = Faults(page_size=150, short_pages=True)
    expected = [blob.name for blob in storage.Client().list_blobs("bucket")]
    gcs.faults.shares = Faults.failing(0.1).shares
    assert sorted(listed(cloud, parts=parts)) == sorted(cloud.files("")) == expected
    assert len(expected) == 2000


def test_a_large_prefix_gives_several_parts_and_a_small_one_a_single_part(gcs, cloud):
    for number in range(1500):
        gcs.put("bucket", f"large/{number:05}", b"")
    gcs.put("bucket", "small/1", b"")
    assert [len(cloud.scan_parts(folder, 8)) for folder in ("large", "small")] == [8, 1]


def test_an_empty_bucket_lists_nothing(cloud):
    assert listed(cloud) == {}


@given(
    st.lists(st.text("09az/_\x7f猫\ud7ff\U0010ffff", max_size=5), min_size=3, unique=True),
    st.booleans(),
    st.integers(1, 40),
)
def test_cuts_lie_in_order_inside_what_is_left(tails, bounded, count):
    *names, end = sorted("in/" + tail for tail in tails)
    cuts = choose_cuts(names, "in/", end if bounded else None, count)
    edges = [names[-1], *cuts, end if bounded else "in0"]
    assert len(cuts) <= count
    assert all(low.encode() < high.encode() for low, high in itertools.pairwise(edges))
