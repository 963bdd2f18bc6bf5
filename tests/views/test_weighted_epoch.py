"""The order under weights, as arithmetic: nothing is read."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkit.loading.records import Span
from shardkit.loading.state import Layout, State
from shardkit.loading.weighted_epoch import WeightedEpoch
from shardkit.loading.weights import RecordWeights, Shares

SPANS = [Span(100, 70_000), Span(80, 56_000), Span(23, 16_100, 1)]
MIX = Shares([0, 180, 203], [0.6, 0.4])
EACH = RecordWeights(*[np.resize([1.0, 1, 0, 5, 1, 0.3], 203)] * 2)
LAYOUTS = st.builds(Layout, st.integers(1, 4), st.integers(1, 7), st.integers(1, 3))


def start(epoch=0, window=20, shuffle=True):
    return State(seed=3, epoch=epoch, shuffle=shuffle, window_bytes=window * 1000)


def steps_of(epoch):
    """Return each step's (draw, record) pairs, over all ranks."""
    world_size, size, workers = epoch.layout
    steps = [[] for _ in range(len(epoch))]
    for rank in range(world_size):
        for worker in range(workers):
            batches = [
                list(zip(window.draws[: window.valid], window.numbers, strict=False))[
                    at : at + size
                ]
                for window in epoch.windows(rank, worker)
                for at in range(0, len(window.numbers), size)
            ]
            for step, batch in zip(steps[worker::workers], batches, strict=True):
                step += batch
    return steps


def records_of(weights, state, layout, spans=SPANS, **options):
    steps = steps_of(WeightedEpoch(spans, weights, state, layout, pad=True, **options))
    return [[int(number) for _, number in step] for step in steps]


@given(
    st.sampled_from([MIX, EACH]),
    st.lists(st.tuples(LAYOUTS, st.integers(0, 9)), min_size=1, max_size=3),
    st.sampled_from([3, 20, 500]),
    st.booleans(),
)
def test_any_changes_of_layout_give_the_same_draws(weights, runs, window, shuffle):
    state, drawn = start(window=window, shuffle=shuffle), []
    expected = Counter(n for step in records_of(weights, state, Layout(1, 203)) for n in step)
    for layout, count in (*runs, (Layout(2, 3), 99)):
        epoch = WeightedEpoch(SPANS, weights, state, layout, pad=True)
        drawn += [pair for step in steps_of(epoch)[:count] for pair in step]
        state = epoch.after(count)
    assert sorted(draw for draw, _ in drawn) == list(range(203))
    assert Counter(int(number) for _, number in drawn) == expected


@pytest.mark.parametrize("step", range(0, 17, 2))
def test_resuming_continues_the_same_stream(step):
    layout = Layout(3, 4, 2)
    later = WeightedEpoch(SPANS, MIX, start(), layout, pad=True).after(step)
    assert records_of(MIX, later, layout) == records_of(MIX, start(), layout)[step:]


@pytest.mark.parametrize("layout", [Layout(1, 10), Layout(5, 2), Layout(2, 5, 3)])
@pytest.mark.parametrize("window", [20, 500])
def test_every_step_has_the_proportions_and_nothing_repeats_early(layout, window):
    seen = np.zeros(203, int)
    for step in records_of(MIX, start(window=window), layout)[:-1]:
        assert 3 <= sum(number >= 180 for number in step) <= 5
        np.add.at(seen, step, 1)
        assert np.ptp(seen[180:]) <= 1 and seen[:180].max() == 1
    assert seen[180:].sum() == pytest.approx(80, abs=1)


def test_a_large_source_is_gone_through_over_the_epochs():
    epochs = [np.concatenate(records_of(MIX, start(n), Layout(1, 7))) for n in range(2)]
    assert len(set(epochs[0])) < 150
    assert set(np.concatenate(epochs)) == set(range(203))


@pytest.mark.parametrize("share", [0.1, 0.33, 0.441])
def test_no_record_is_passed_over_when_the_draws_are_no_whole_number(share):
    weights, seen, drawn = Shares([0, 180, 203], [share, 1 - share]), set(), 0
    for epoch in range(9):
        numbers = np.concatenate(records_of(weights, start(epoch), Layout(1, 203)))
        seen.update(numbers[numbers < 180])
        drawn += np.sum(numbers < 180)
        assert len(seen) == min(drawn, 180)


def test_a_record_is_drawn_by_its_weight_and_its_repeats_are_spread():
    weights = np.resize([1.0, 1, 0, 5, 1, 0.3], 203)
    expected = weights * 203 / weights.sum()
    epochs = [np.concatenate(records_of(EACH, start(n), Layout(1, 1))) for n in range(13)]
    counts = np.array([np.bincount(order, minlength=203) for order in epochs])
    assert np.abs(counts - expected).max() < 1
    assert np.abs(counts.mean(axis=0) - expected).max() < 0.2
    for number in np.flatnonzero(counts[0] > 2):
        places, count = np.flatnonzero(epochs[0] == number), counts[0, number]
        assert np.abs(places / 203 - (np.arange(count) + 0.5) / count).max() < 0.5 / count + 0.03


def test_virtual_ranks_give_the_same_global_batches():
    layouts = Layout(1, 12), Layout(2, 6, 2), Layout(6, 2)
    runs = [list(map(sorted, records_of(MIX, start(), one, virtual_ranks=6))) for one in layouts]
    assert runs[0] == runs[1] == runs[2]


def test_sources_that_alternate_reach_every_rank():
    epoch = WeightedEpoch(SPANS, Shares([0, 180, 203], [1, 1]), start(), Layout(2, 1), pad=False)
    numbers = np.concatenate([window.numbers for window in epoch.windows(1)])
    assert 0.35 < np.mean(numbers >= 180) < 0.65


@pytest.mark.parametrize("layout", [Layout(1, 256), Layout(64, 32, 4)])
def test_reads_stay_large_and_shuffled(layout):
    spans, mix = [Span(1200, 132_000_000)] * 1100, Shares([0, 1_200_000, 1_320_000], [0.7, 0.3])
    epoch = WeightedEpoch(spans, mix, start(window=128_000), layout, pad=False)
    numbers = next(epoch.windows(layout.world_size // 2, layout.workers // 2)).numbers
    assert len(numbers) / np.count_nonzero(np.diff(np.sort(numbers)) != 1) > 25
    assert np.mean(np.abs(np.diff(numbers)) == 1) < 0.02
