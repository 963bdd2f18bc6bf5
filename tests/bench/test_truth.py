"""The harness, given readers whose behaviour is known. Time passes only when they say so."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from shardkit import ShardkitError
from shardkit.bench import accelerators, findings, run
from shardkit.bench.cases import SIDES, Case, Settings
from shardkit.bench.race import Entrant, Race
from shardkit.bench.results import Scope, compare
from shardkit.bench.trials import Delivery, Reader, Timer
from shardkit.bench.with_python import PythonReader
from shardkit.progress import Progress

CASE = Case(reader="python", cache="remote")
TRAINING = Case(reader="python", cache="remote", decode=True)
PIXELS = np.zeros((1, 1, 1, 3), np.uint8)
SCOPE = Scope(
    dataset="d",
    source="s",
    split="train",
    records=1_000_000,
    bytes=100 * (100 << 20),
    shards=100,
    sampled_images=640,
    sampled_shards=10,
    converted_images=0,
    same_storage=True,
)


@pytest.fixture(autouse=True)
def _no_eviction(monkeypatch):
    monkeypatch.setattr(Timer, "_evict", lambda *_: None)


class Scripted(Reader):
    """Delivers real images one at a time, each after `delay(side, concurrency, number)`."""

    name = "python"

    def __init__(self, sample, delay, tamper=lambda images: images):
        super().__init__(sample, 1)
        self.delay, self.tamper = delay, tamper
        self.now = 0.0
        self.calls = []
        self._read = cache(lambda file: sample.raw_files.read([file]))

    def title(self, case, side):
        return "a script"

    def raw_levels(self, case):
        return [1]

    def prepare(self, case, side, part, concurrency):
        self.calls.append((side, concurrency))
        self.now += 0.001
        if case.decode:
            names = self.tamper(list(range(len(part))) if side == "raw" else part.keys())
            return self._deliver(side, concurrency, [Delivery(PIXELS, [n]) for n in names])
        images = self.tamper([self._read(file)[0] for file in part.files()])
        return self._deliver(side, concurrency, [Delivery([image]) for image in images])

    def _deliver(self, side, concurrency, deliveries):
        for number, delivery in enumerate(deliveries):
            self.now += self.delay(side, concurrency, number)
            yield delivery

    def timer(self):
        return Timer(self, lambda: self.now)

    def race(self, case=CASE, seconds=100, concurrency=(1,), repeats=3, others=()):
        entrants = [Entrant(self.timer(), case, s, level) for level in concurrency for s in SIDES]
        return Race(640, lambda: self.now).run([*entrants, *others], seconds, repeats)


def race(sample, delay, *arguments, **settings):
    reader = Scripted(sample, delay)
    return compare(reader.race(*arguments, **settings), SCOPE), reader


def test_a_known_delay_is_measured_as_that(sample):
    found, _ = race(sample, lambda side, *_: 0.004 if side == "raw" else 0.0005)
    assert (found.winner, found.speedup) == ("shards", pytest.approx(8))
    assert found.raw.images_per_second == pytest.approx(250)
    assert found.raw.first_batch_seconds == pytest.approx(64 * 0.004)
    assert found.shards.wait_p50_seconds == pytest.approx(64 * 0.0005)
    assert found.raw.epoch_seconds == pytest.approx(4000)


def test_megabytes_are_those_of_the_images(sample, packed):
    found, _ = race(sample, lambda *_: 1 / 640)
    total = sum(path.stat().st_size for path in packed[0].glob("*/*.jpg"))
    assert found.shards.megabytes_per_second == pytest.approx(total / 1e6)


def test_a_stall_shows_in_p99_and_not_in_p50(sample):
    found, _ = race(sample, lambda side, _, number: 1.001 if number == 300 else 0.001)
    assert found.raw.wait_p50_seconds == pytest.approx(0.064)
    assert found.raw.wait_p99_seconds == pytest.approx(1.064)


def test_the_real_clocks_tell_sleep_from_work(sample):
    def delay(side, _, number):
        if number == 0 and side == "raw":
            time.sleep(0.2)
        end = time.process_time() + 0.2
        while number == 0 and side == "shards" and time.process_time() < end:
            pass
        return 0

    timer = Timer(Scripted(sample, delay))
    asleep, busy = (timer.trial(CASE, side, 8, 1) for side in SIDES)
    assert asleep.cpu_seconds < 0.2 <= asleep.seconds
    assert busy.cpu_seconds >= 0.2


def test_the_same_reader_on_both_sides_comes_out_even(sample):
    found, _ = race(sample, lambda *_: 0.001)
    assert (found.winner, found.speedup) == ("even", pytest.approx(1))


def test_a_machine_that_slows_down_favours_neither_side(sample):
    reader = Scripted(sample, lambda *_: 0.001 * len(reader.calls))
    held = reader.race(seconds=1000, repeats=4)
    assert [trial.side for trial in held.trials] == ["raw", "shards", "shards", "raw"] * 2
    found = compare(held, SCOPE)
    assert (found.winner, found.speedup) == ("even", pytest.approx(1, abs=0.03))


def test_each_side_races_at_its_own_best_concurrency(sample):
    sweet = {"raw": 16, "shards": 2}
    found, _ = race(
        sample,
        lambda side, level, _: 0.001 * (1 + abs(level - sweet[side])),
        concurrency=[1, 2, 16, 64],
    )
    assert (found.raw.concurrency, found.shards.concurrency, found.winner) == (16, 2, "even")


def test_one_lucky_trial_does_not_pick_a_weak_level_for_raw_files(sample):
    def delay(side, level, _):
        lucky = all(tried == 1 for _, tried in reader.calls)
        return 0.0005 if lucky else 0.004 if level == 1 else 0.001

    reader = Scripted(sample, delay)
    held = reader.race(concurrency=[1, 8])
    assert max(held.sweep, key=lambda trial: trial.rate).concurrency == 1
    assert compare(held, SCOPE).raw.concurrency == 8


def test_slow_storage_gets_fewer_images_and_not_more_time(sample):
    found, reader = race(sample, lambda *_: 0.005, seconds=15, concurrency=[1, 2, 4])
    assert 12.5 < reader.now < 15.5
    assert {trial.images for trial in found.trials} == {found.images}
    assert found.images < sample.images


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    "tamper",
    [
        lambda images: images[1:],
        lambda images: [*images, images[0]],
        lambda images: [images[1], *images[1:]],
        lambda images: [images[0][:-1], *images[1:]],
    ],
    ids=["drops", "adds", "repeats", "cuts"],
)
def test_a_reader_that_delivers_other_images_is_caught(sample, side, tamper):
    timer = Scripted(sample, lambda *_: 0.001, tamper).timer()
    with pytest.raises(ShardkitError, match="asked for 640 images"):
        timer.trial(CASE, side, 640, 1)


@pytest.mark.parametrize("side", SIDES)
def test_a_decoding_reader_that_repeats_an_image_or_has_the_wrong_size_is_caught(sample, side):
    reader = Scripted(sample, lambda *_: 0.001, lambda names: [names[1], *names[1:]])
    with pytest.raises(ShardkitError, match="delivered 64 and missed 1,"):
        reader.timer().trial(TRAINING, side, 64, 1)
    reader.image_size = 2
    with pytest.raises(ShardkitError, match=r"shape \(1, 1, 1, 3\)"):
        reader.timer().trial(TRAINING, side, 64, 1)


def test_a_failing_thread_fails_the_trial(sample, monkeypatch):
    monkeypatch.setattr(sample.raw_files, "read", lambda *_: 1 / 0)
    monkeypatch.setattr(sample, "check_source", lambda part: None)
    with pytest.raises(ZeroDivisionError):
        Timer(PythonReader(sample, 8)).trial(CASE, "raw", 640, 4)


def test_a_much_faster_side_reads_more_images(sample):
    found, _ = race(sample, lambda side, *_: 0.01 if side == "raw" else 0.0001, seconds=10)
    assert {(t.side, t.images) for t in found.trials} == {("raw", found.images), ("shards", 640)}
    assert found.images < 640
    assert found.speedup == pytest.approx(100)


def test_a_noisy_loss_is_inconclusive_until_spare_time_settles_it(sample, target):
    def delay(side, *_):
        turn = [one for one, _ in reader.calls].count("shards")
        return 0.001 if side == "raw" else 0.001 * (1.05, 1.4, 2)[turn % 3]

    reader = Scripted(sample, delay)
    whole = run._Run(target, Settings(readers=["python"]), ExitStack(), Progress())
    whole._races.append(reader.race())
    [found] = whole.comparisons()
    assert (found.winner, found.speedup) == ("inconclusive", pytest.approx(1 / 1.4))
    whole._settle(time.monotonic())
    assert len(whole.comparisons()[0].trials) == 6
    whole._settle(time.monotonic() + 100)
    assert whole.comparisons()[0].winner == "raw"


def test_requests_and_their_price_follow_from_the_split(sample):
    found, _ = race(sample, lambda *_: 0.001)
    assert (found.raw.epoch_requests, found.raw.epoch_dollars) == (1_000_000, pytest.approx(0.4))
    assert found.shards.epoch_requests == 100 * (27 + 1)  # 4 MB blocks, and the index


def remote(sample, raw, shards, **case):
    rates = {"raw": raw, "shards": shards}
    case = Case(**{"reader": "python", "cache": "remote", **case})
    return race(sample, lambda side, *_: 1 / rates[side], case)[0]


def test_the_best_of_all_raw_readers_races_the_shards(sample):
    slow = Scripted(sample, lambda side, *_: 1 / (100 if side == "raw" else 9000))
    fast = Scripted(sample, lambda *_: 1 / 3000)
    other = Entrant(fast.timer(), Case(reader="torch", cache="remote"), "raw", 1)
    found = compare(slow.race(others=[other]), SCOPE)
    assert (found.case.reader, found.speedup) == ("torch", pytest.approx(3))
    assert "3.0x as fast" in findings.verdict([found])


def test_the_verdict_is_the_training_race_and_says_when_shards_do_not_win(sample):
    races = [remote(sample, 100, 9000), remote(sample, 2000, 1000, decode=True, reader="torch")]
    plain = remote(sample, 500, 520, decode=True)
    assert findings.verdict([*races, plain]) == (
        "From Cloud Storage, shards lose: they feed PyTorch only 0.50x as fast as a script on raw "
        "files."
    )
    assert findings.verdict([races[0], plain]) == (
        "From Cloud Storage, shards feed a training loop no faster than a script on raw files."
    )


def test_advice_gives_idle_time_accelerators_and_the_limit(sample):
    comparisons = [remote(sample, 1000, 20_000), remote(sample, 800, 2000, decode=True)]
    advice = accelerators.advise(comparisons, 4000)
    assert [(a.idle_share, a.accelerators, a.limit) for a in advice] == [
        pytest.approx(row)
        for row in [
            (0.75, 0.25, "storage"),
            (0, 5, "none"),
            (0.8, 0.2, "storage"),
            (0.5, 0.5, "decoding"),
        ]
    ]


def test_steady_feeders_idle_any_number_of_accelerators_alike(sample):
    found = list(accelerators.stragglers([remote(sample, 1000, 8000, decode=True)], 4000))
    assert [(s.accelerators, s.raw_idle_share, s.shards_idle_share) for s in found] == [
        pytest.approx((count, 0.75, 0)) for count in (8, 256, 1024)
    ]


def test_a_rare_stall_idles_many_accelerators_more_than_few(sample):
    even = remote(sample, 1000, 1000, decode=True)
    # Both give a batch each 64 ms on average, but raw files lose half their time in one stall.
    uneven = {"raw": [0.032] * 999 + [32.032], "shards": [0.064] * 1000}
    trials = [replace(trial, waits=uneven[trial.side]) for trial in even.trials[:2]]
    few, many, most = accelerators.stragglers([replace(even, trials=trials)], 500)
    assert 0.3 < few.raw_idle_share < many.raw_idle_share <= most.raw_idle_share
    assert (most.raw_idle_share > 0.9, most.shards_idle_share) == (True, 0)
