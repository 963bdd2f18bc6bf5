import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from shardkit.planning import balance

SIZES = {
    "photos": lambda rng, n: rng.lognormal(11.5, 0.6, n),
    "wide": lambda rng, n: rng.lognormal(11, 1.6, n),
    "pareto": lambda rng, n: 3000 * (1 + rng.pareto(1.2, n)),
    "thumbs": lambda rng, n: rng.normal(3000, 400, n),
    "two kinds": lambda rng, n: rng.lognormal(np.where(rng.random(n) < 0.1, 14, 10), 0.3),
}


def spread(weights, shard):
    totals = np.bincount(shard, weights)
    return np.ptp(totals) / totals.mean()


@pytest.mark.parametrize("kind", SIZES)
@given(seed=st.integers(0, 2**32), shards=st.integers(1, 40), each=st.floats(200, 600))
def test_shards_are_within_one_record_and_a_thousandth_in_bytes(kind, seed, shards, each):
    weights = SIZES[kind](np.random.default_rng(seed), int(shards * each)).astype(np.int64)
    lightest_others = np.sort(weights)[: 3 * int(each)].mean() * each
    assume(weights.max() + lightest_others < 0.9 * weights.sum() / shards)
    shard = balance.deal(weights, shards)
    assert np.ptp(np.bincount(shard, minlength=shards)) <= 1
    assert spread(weights, shard) <= 0.001


def test_a_file_larger_than_a_shard_gets_the_smallest_company():
    weights = np.random.default_rng(0).integers(1000, 9000, 1000)
    weights[0] = 10**7
    shard = balance.deal(weights, 5)
    totals = np.sort(np.bincount(shard, weights))
    assert totals[-1] <= 1.001 * (10**7 + np.sort(weights)[:199].sum())
    assert np.ptp(totals[:-1]) / totals[0] < 0.001


def test_few_files_move_so_the_shuffle_stands():
    weights = SIZES["photos"](np.random.default_rng(0), 50_000).astype(np.int64)
    assert (balance.deal(weights, 50) != np.arange(50_000) // 1000).mean() < 0.03


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=30), st.data())
def test_any_input_fills_every_shard(weights, data):
    shards = data.draw(st.integers(1, len(weights)))
    counts = np.bincount(balance.deal(np.array(weights), shards), minlength=shards)
    assert counts.min() >= max(1, counts.max() - 1)


@pytest.mark.parametrize(
    ("size", "records", "options", "count"),
    [
        (1, 1, {}, 1),
        (1_300_000_000, 10**4, {}, 10),
        (8 * 10**12, 73 * 10**6, {}, 9_999),
        (8 * 10**12, 73 * 10**6, {"multiple_of": 72}, 9_936),
        (20 * 10**12, 10**8, {}, 20_000),
        (8 * 10**12, 73 * 10**6, {"shard_size": 10**8}, 80_000),
        (10**9, 10**4, {"multiple_of": 72}, 72),
        (10**9, 50, {"multiple_of": 72}, 50),
        (10**9, 100, {"num_shards": 1024, "multiple_of": 8}, 96),
        (10**9, 7, {"num_shards": 1024}, 7),
        (10**9, 10**4, {"num_shards": {"train": 12, "val": 3}}, 12),
        (10**9, 10**4, {"num_shards": {"val": 3}}, 8),
    ],
)
def test_shard_counts(size, records, options, count):
    assert balance.shard_count("train", size, records, options) == count
