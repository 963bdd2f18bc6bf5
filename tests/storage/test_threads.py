import gc
import os
import threading
from concurrent.futures import thread as executors

import pytest

from shardkit.errors import ShardkitError
from shardkit.storage.threads import map_ahead, run_ahead
from tests.support.threads import watch_threads


def test_results_come_in_order_and_no_more_than_the_budget_is_started():
    taken = []
    items = (taken.append(n) or n for n in range(50))
    for number, square in enumerate(map_ahead(lambda n: n * n, items, threads=3, budget=4)):
        assert square == number * number
        assert len(taken) <= number + 5


@pytest.mark.parametrize("late", [0, 10])
def test_work_goes_on_past_a_late_item_but_only_so_far(late):
    begun = [threading.Event() for _ in range(30)]

    def work(number):
        begun[number].set()
        if number == late:  # four fit the budget, and three more may overtake
            return begun[late + 6].wait(60), begun[late + 7].wait(0.2)
        return number

    results = list(map_ahead(work, range(30), threads=2, budget=4, overtaking=3))
    assert results == [(True, False) if number == late else number for number in range(30)]


def test_closing_from_one_of_its_own_threads_does_not_wait_for_that_thread():
    started, suspended, closed = (threading.Event() for _ in range(3))

    def work(number):
        if not number:
            started.wait()
        else:
            started.set()
            suspended.wait()
            results.close()
            closed.set()

    results = map_ahead(work, range(2), threads=2)
    next(results)
    suspended.set()
    assert closed.wait(60)


BOTH = pytest.mark.parametrize(
    "ahead",
    [
        lambda work: map_ahead(work, range(9), threads=1),
        lambda work: run_ahead(work(number) for number in range(9)),
    ],
    ids=["map_ahead", "run_ahead"],
)


@BOTH
def test_the_collector_may_close_it_under_a_lock_that_its_thread_needs(ahead):
    lock, begun, threads = executors._global_shutdown_lock, threading.Event(), watch_threads()
    locked, outcome = threading.Event(), []

    def work(number):
        if number == 1:
            begun.set()
            locked.wait()
            if got := lock.acquire(timeout=20):  # as any `submit` does
                lock.release()
            outcome.append(got)

    cycle = [ahead(work)]
    cycle.append(cycle)
    next(cycle[0])
    begun.wait()
    with lock:
        locked.set()
        del cycle
        gc.collect()
    assert (threads(patience=30), outcome) == ([], [True])


@BOTH
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_going_on_in_a_forked_child_is_an_error_and_not_a_hang(ahead):
    results = ahead(str)
    next(results)
    if (child := os.fork()) == 0:
        try:
            list(results)
        except ShardkitError:
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert list(results) == list("12345678")


def test_run_ahead_closes_its_items_and_ends_its_thread():
    items, threads = (number for number in range(9)), watch_threads()
    results = run_ahead(items)
    assert next(results) == 0
    results.close()
    assert (list(items), threads()) == ([], [])
