"""The queue's policy, in a discrete-event simulation whose unit of time is the input period."""

import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np
import pytest

from lidarseg_ros.ros.scan_queue import QUEUE_CAPACITY, ScanQueue

ARRIVAL_TIMES = np.arange(300.0)
OVERLOADS = [1.05, 1.3, 2, 5, 20]


class Output(NamedTuple):
    index: int
    age: float
    is_newest: bool  # when its processing started


def simulate_worker(processing_times, arrival_times=ARRIVAL_TIMES, pose_delay=0.0):
    """Return the outputs of a worker whose last processing time repeats."""
    skip_counts, outputs, now = [], [], 0.0
    queue, pending = ScanQueue(skip_counts.append), deque(enumerate(arrival_times))

    def deliver_until(time):
        while pending and pending[0][1] <= time:
            queue.put(*pending.popleft())

    for seconds in itertools.chain(processing_times, itertools.repeat(processing_times[-1])):
        if len(outputs) + sum(skip_counts) + len(pending) == len(arrival_times):
            if not pending:
                return outputs
            deliver_until(now := pending[0][1])
        index = queue.get()
        is_newest = index == len(arrival_times) - len(pending) - 1
        deliver_until(now := max(now, arrival_times[index] + pose_delay) + seconds)
        queue.record_processing_time(seconds)
        outputs.append(Output(index, now - arrival_times[index], is_newest))


def get_max_age(outputs):
    return max(output.age for output in outputs)


@pytest.mark.parametrize("fast_count", [0, 30])
@pytest.mark.parametrize("load", OVERLOADS)
def test_overload_publishes_the_newest_scan(load, fast_count):
    outputs = simulate_worker([0.5] * fast_count + [load])
    assert get_max_age(outputs) <= 2 * load
    assert all(output.is_newest for output in outputs[fast_count + 2 :])
    assert len(outputs) >= fast_count + (300 - fast_count) / load  # the worker never idles


@pytest.mark.parametrize("load", OVERLOADS)
def test_overload_with_jitter_keeps_the_age_limit(load):
    random = np.random.default_rng(0)
    arrival_times = ARRIVAL_TIMES + random.uniform(0, 0.1, 300)
    outputs = simulate_worker(load * random.uniform(0.8, 1.2, 300), arrival_times)
    assert get_max_age(outputs) <= 2.5 * load


@pytest.mark.parametrize("cycle", [[1.5, 0.7], [1.8, 0.7, 0.7], [4, 0.5, 0.5, 0.5, 0.5]])
def test_periodic_slow_scans_are_an_overload(cycle):
    assert get_max_age(simulate_worker(cycle * 150)) <= 1.5 * max(cycle)


@pytest.mark.parametrize("load", OVERLOADS)
def test_overload_after_a_pause_keeps_the_age_limit(load):
    arrival_times = ARRIVAL_TIMES + 100 * (ARRIVAL_TIMES >= 30)
    assert get_max_age(simulate_worker([0.5] * 30 + [load], arrival_times)) <= 2.5 * load


@pytest.mark.parametrize("load", OVERLOADS)
def test_overload_after_a_stall_drops_its_backlog(load):
    outputs = simulate_worker([6, load])
    assert get_max_age(outputs[1 + math.ceil(0.3 / (load - 1)) :]) <= 2 * load


@pytest.mark.parametrize("stall_index", [0, 1, 30])
@pytest.mark.parametrize("stall", [1.5, 3, QUEUE_CAPACITY + 0.5])
@pytest.mark.parametrize("load", [0.2, 0.9])
def test_single_stall_loses_nothing(load, stall, stall_index):
    outputs = simulate_worker([load] * stall_index + [stall, load])
    assert [output.index for output in outputs] == [*range(300)]
    assert outputs[-1].age == pytest.approx(load)


def test_stall_after_an_overload_loses_nothing():
    outputs = simulate_worker([3] * 20 + [0.5] * 10 + [5, 0.5])
    assert [output.index for output in outputs[22:]] == [*range(outputs[22].index, 300)]


def test_overflow_drops_the_backlog():
    outputs = simulate_worker([20.5, 0.5])
    assert [output.index for output in outputs] == [0, *range(20, 300)]


def test_burst_from_a_stalled_publisher_loses_nothing():
    arrival_times = np.where((ARRIVAL_TIMES >= 30) & (ARRIVAL_TIMES < 34), 34, ARRIVAL_TIMES)
    assert len(simulate_worker([0.5], arrival_times)) == 300


def test_synchronised_sensors_on_one_topic_lose_nothing_once_the_period_is_known():
    outputs = simulate_worker([0.5], ARRIVAL_TIMES // 4 * 4)
    assert {output.index for output in outputs} >= {*range(16, 300)}


def test_late_poses_are_no_overload():
    assert len(simulate_worker([0.5], pose_delay=3)) == 300


def test_closed_queue_returns_none():
    queue = ScanQueue(print)
    queue.put("scan", 0)
    queue.close()
    assert queue.get() is None
