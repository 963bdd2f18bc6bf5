"""The epoch arithmetic, on manifests alone."""

import json
import tracemalloc
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkit.errors import UsageError
from shardkit.loading.epoch import Epoch
from shardkit.loading.hashing import permute
from shardkit.loading.order import BlockOrder
from shardkit.loading.records import Span
from shardkit.loading.state import Identity, Layout, State

IDENTITY = Identity("id", 1, "train")


def shard(records, record_bytes=1000, commit=0):
    return Span(records, records * record_bytes, commit)


def start(window_bytes=128_000_000, *, seed=0, epoch=0, shuffle=True, format=2):
    return State(seed=seed, epoch=epoch, shuffle=shuffle, window_bytes=window_bytes, format=format)


def batches(epoch, layout, rank):
    """Return a rank's batches without padding, taken from its workers in turn."""
    made = []
    for worker in range(layout.workers):
        made.append([])
        for numbers, valid in epoch.windows(rank, worker):
            assert len(numbers) % layout.batch_size == 0
            firsts = range(0, len(numbers), layout.batch_size)
            made[-1] += [numbers[:valid][at : at + layout.batch_size].tolist() for at in firsts]
    assert sum(map(len, made)) == len(epoch)
    return [made[step % layout.workers][step // layout.workers] for step in range(len(epoch))]


def steps(shards, state, layout, pad=False, virtual_ranks=None):
    """Return every step's batches of all ranks."""
    epoch = Epoch(shards, state, layout, pad=pad, virtual_ranks=virtual_ranks)
    ranks = [batches(epoch, layout, rank) for rank in range(layout.world_size)]
    return list(zip(*ranks, strict=True))


def flat(made):
    return list(chain.from_iterable(chain.from_iterable(made)))


def saved(state):
    return State.decode(json.loads(json.dumps(state.encode(IDENTITY))), IDENTITY)


SPLITS = st.lists(
    st.builds(shard, st.integers(1, 40), st.sampled_from([500, 700, 9000]), st.integers(0, 2)),
    min_size=1,
    max_size=6,
)
LAYOUTS = st.builds(Layout, st.integers(1, 9), st.integers(1, 6), st.integers(1, 3))
STARTS = st.builds(
    start,
    st.sampled_from([1, 20_000, 10**8]),
    seed=st.integers(0, 2**64 - 1),
    shuffle=st.booleans(),
    format=st.integers(1, 2),
)


@given(SPLITS, STARTS, LAYOUTS)
def test_padding_gives_every_record_once_in_the_fewest_steps(shards, state, layout):
    count = sum(s.records for s in shards)
    made = steps(shards, state, layout, pad=True)
    assert sorted(flat(made)) == list(range(count))
    assert len(made) == -(-count // (layout.world_size * layout.batch_size))


@given(SPLITS, STARTS, LAYOUTS)
def test_dropping_gives_full_batches_and_loses_less_than_a_global_batch(shards, state, layout):
    count, whole = sum(s.records for s in shards), layout.world_size * layout.batch_size
    made = steps(shards, state, layout)
    assert len(flat(made)) == len(set(flat(made))) == len(made) * whole == count - count % whole


@given(SPLITS, STARTS, LAYOUTS, st.booleans())
def test_resuming_at_any_step_continues_the_same_stream(shards, state, layout, pad):
    made = steps(shards, state, layout, pad)
    for cut in range(len(made) + 1):
        assert steps(shards, saved(state.after(layout, cut)), layout, pad) == made[cut:]


@given(SPLITS, STARTS, LAYOUTS, LAYOUTS)
def test_another_layout_at_any_step_gives_exactly_the_rest(shards, state, before, after):
    made = steps(shards, state, before, pad=True)
    for cut in range(len(made) + 1):
        rest = steps(shards, saved(state.after(before, cut)), after, pad=True)
        assert sorted(flat(rest)) == sorted(flat(made[cut:]))


@given(
    STARTS, st.lists(st.tuples(LAYOUTS, st.integers(0, 4)), min_size=2, max_size=6), st.booleans()
)
def test_many_changes_repeat_nothing_and_lose_only_the_remainder(state, changes, pad):
    shards, seen = [shard(100), shard(97), shard(11, 9000)], []
    for layout, count in changes:
        made = steps(shards, state, layout, pad)[:count]
        seen += flat(made)
        state = saved(state.after(layout, len(made)))
    seen += flat(steps(shards, state, layout, pad))
    assert len(seen) == len(set(seen))
    assert 208 - len(seen) < (1 if pad else layout.world_size * layout.batch_size)


def test_72_ranks_resume_as_68_and_then_as_72_again():
    shards, state, seen = [shard(1163, 110_000)] * 50, start(8_000_000), []
    for ranks, count in ((72, 17), (68, 9), (72, None)):
        layout = Layout(ranks, 16)
        made = steps(shards, state, layout, pad=True)[:count]
        seen += flat(made)
        state = saved(state.after(layout, len(made)))
    assert sorted(seen) == list(range(58_150))
    assert len(json.dumps(state.encode(IDENTITY))) < 400


def test_each_seed_and_epoch_has_its_own_order_and_drops_other_records():
    states = [start(seed=seed, epoch=epoch) for seed in range(3) for epoch in range(3)]
    orders = [flat(steps([shard(503)] * 2, state, Layout(2, 5))) for state in states]
    assert len({tuple(order[:5]) for order in orders}) == 9
    assert len({frozenset(order) for order in orders}) == 9


def test_without_shuffling_one_rank_gets_the_stored_order():
    made = steps([shard(7), shard(30, 9000)], start(50_000, shuffle=False), Layout(1, 4), pad=True)
    assert flat(made) == list(range(37))


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        (1, [162792, 205316, 614025, 115285, 366162, 523364]),
        (2, [391980, 164933, 110071, 274484, 755298, 783312]),
    ],
)
def test_orders_never_change_because_saved_states_stand_for_them(format, expected):
    shards = [shard(40_000, 3000, n // 8) for n in range(20)] + [shard(900, 110_000, 3)] * 3
    state = saved(start(seed=5, epoch=2, format=format).after(Layout(8, 32, 2), 100))
    first = next(Epoch(shards, state, Layout(6, 64), pad=False).windows(4))
    assert first.numbers[:6].tolist() == expected


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 63, 64, 65, 1000])
def test_the_unbuilt_permutation_is_one(count):
    assert sorted(permute(np.arange(count), count, 7)) == list(range(count))


@pytest.mark.parametrize("window_bytes", [100_000, 128_000_000])
@pytest.mark.parametrize("format", [1, 2])
def test_the_block_order_of_a_split_with_large_indexes_holds_every_record(window_bytes, format):
    shards = [shard(50_021, 3000)] * 13 + [shard(77, 500_000)]
    numbers = BlockOrder(shards, window_bytes, 3, format).numbers(np.arange(650_350))
    assert np.array_equal(np.sort(numbers), np.arange(650_350))


def test_every_window_mixes_many_shards_old_and_appended_within_the_budget():
    shards = [shard(4000, 3000)] * 100 + [shard(60, 2_000_000)] * 10
    for numbers, _ in Epoch(shards, start(), Layout(2, 32), pad=False).windows(1):
        large = int((numbers >= 400_000).sum())
        assert 100e6 < large * 2e6 + (len(numbers) - large) * 3000 <= 128e6
        assert large >= 25
        assert len(set((numbers[:32] // 4000).tolist())) >= 10


@pytest.mark.parametrize(
    ("records", "record_bytes"), [(1160, 110_000), (7300, 110_000), (40_000, 3000), (10**5, 10_000)]
)
@pytest.mark.parametrize("format", [1, 2])
def test_a_share_of_a_gigabyte_is_long_runs_and_needs_few_indexes(records, record_bytes, format):
    shards = [shard(records, record_bytes)] * 5000
    layout = Layout(5000 * records * record_bytes // 10**9, 64)
    epoch = Epoch(shards, start(format=format), layout, pad=False)
    numbers = np.sort(np.concatenate([window.numbers for window in epoch.windows(17)]))
    share = len(numbers) * record_bytes
    assert share / (1 + (np.diff(numbers) != 1).sum()) > 3e6
    if format == 1:  # whole indexes
        assert len(np.unique(numbers // records)) * records * 64 < 0.2 * share
    else:  # their row groups
        assert len(np.unique(numbers // 4096)) * min(records, 4096) * 64 < 0.2 * share


def test_73_million_records_on_1024_ranks_are_even_in_bytes_and_take_little_memory():
    sizes = np.array([100_000] * 7000 + [120_000] * 2900 + [900_000] * 100)
    shards = [shard(7300, size) for size in sizes.tolist()]
    tracemalloc.start()
    epoch, loads = Epoch(shards, start(), Layout(1024, 256), pad=False), Counter()
    next(epoch.windows(1023))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for rank in range(0, 1024, 64):
        for numbers, _ in epoch.windows(rank):
            loads[rank] += sizes[numbers // 7300].sum()
    assert peak < 5e6
    assert len(epoch) == 278
    assert max(loads.values()) < 1.05 * min(loads.values())


def test_a_split_beyond_the_arithmetic_is_refused():
    with pytest.raises(UsageError, match="up to 3,000,000,000"):
        Epoch([shard(10**6)] * 3001, start(), Layout(1, 1), pad=False)


@pytest.mark.parametrize("ranks", [1, 64])
@pytest.mark.parametrize("record_bytes", [800, 3000])
def test_an_append_of_like_images_is_in_every_step(ranks, record_bytes):
    per_shard = 120_000_000 // record_bytes
    shards = [shard(per_shard, record_bytes)] * (600_000 // per_shard)
    epoch = Epoch([*shards, shard(60_000, record_bytes, 1)], start(), Layout(ranks, 256), pad=False)
    for rank in range(ranks):
        for numbers, _ in epoch.windows(rank):
            new = numbers >= 600_000
            assert abs(new.sum() - len(numbers) / 11) <= 1
            assert new.reshape(-1, 256).any(axis=1).all()


def test_a_window_draws_on_many_shards_however_large_their_indexes():
    numbers, _ = next(
        Epoch([shard(160_000, 800)] * 100, start(), Layout(1, 256), pad=False).windows(0)
    )
    assert len(set((numbers // 160_000).tolist())) >= 16


def test_each_of_many_commits_is_in_every_window_in_proportion():
    shards = [shard(3000, 3000, commit) for commit in range(110)]
    for numbers, _ in Epoch(shards, start(), Layout(2, 256), pad=False).windows(1):
        assert np.abs(np.bincount(numbers // 3000) - len(numbers) / 110).max() < 7


WORLDS = st.sampled_from([1, 2, 3, 6])


@given(SPLITS, STARTS, WORLDS, st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_virtual_ranks_give_the_same_global_batches_on_any_world_size(
    shards, state, world_size, each, workers, pad
):
    whole = steps(shards, state, Layout(6, each), pad, 6)
    made = steps(shards, state, Layout(world_size, 6 * each // world_size, workers), pad, 6)
    assert [flat([step]) for step in made] == [flat([step]) for step in whole]
    count = sum(s.records for s in shards)
    assert len(flat(made)) == len(set(flat(made))) == (count if pad else count - count % (6 * each))


@given(SPLITS, STARTS)
def test_with_virtual_ranks_smaller_steps_add_up_to_the_large_ones(shards, state):
    large, small = (steps(shards, state, Layout(size, 4), False, 4) for size in (4, 2))
    for step, batch in enumerate(large):
        assert sorted(flat([batch])) == sorted(flat(small[2 * step : 2 * step + 2]))


@given(SPLITS, STARTS, WORLDS, LAYOUTS)
def test_virtual_ranks_resume_at_any_step_on_any_layout(shards, state, world_size, other):
    made, layout = steps(shards, state, Layout(2, 6), True, 6), Layout(world_size, 12 // world_size)
    epoch = Epoch(shards, state, Layout(2, 6), pad=True, virtual_ranks=6)
    for cut in range(len(made) + 1):
        assert flat(steps(shards, saved(epoch.after(cut)), layout, True, 6)) == flat(made[cut:])
        plain = steps(shards, saved(epoch.after(cut)), other, True)
        assert sorted(flat(plain)) == sorted(flat(made[cut:]))


@pytest.mark.parametrize("world_size", [1, 8, 64])
def test_virtual_ranks_keep_to_the_budget_and_at_full_size_read_whole_blocks(world_size):
    epoch = Epoch(
        [shard(1160, 110_000)] * 500, start(), Layout(world_size, 64), pad=False, virtual_ranks=64
    )
    windows = [numbers for numbers, _ in islice(epoch.windows(0), 8)]
    assert max(map(len, windows)) * 110_000 <= 128e6
    if world_size == 64:
        assert max((np.diff(np.sort(numbers)) != 1).sum() for numbers in windows) <= 33
