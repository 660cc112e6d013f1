"""The two-thread path. `threads` is explicit, since its default is 1 on a worker with one core."""

import threading
from dataclasses import asdict
from itertools import permutations

import numpy as np
import pytest

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.evaluation.workloads import emulate_stock_driver
from lidarseg_ros.geometry.projection import EMPTY_KEY, insert_points
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.runtime.concurrency import BackgroundExecutor, run_partitioned


def collect_outputs(scans, thread_count):
    with Segmenter(device="cpu", threads=thread_count) as segmenter:
        results = [segmenter(s.points, s.pose, s.stamp, s.ring, s.times) for s in scans]
        assert results[-1].objects
        return [asdict(result) | {"seconds": None} for result in results], segmenter.get_map()


@pytest.mark.parametrize("prepare_scans", [list, emulate_stock_driver])
def test_results_and_map_do_not_depend_on_thread_count(simulated, prepare_scans, monkeypatch):
    scans = prepare_scans([Scan(s.points, None, None, s.pose, s.stamp) for s in simulated])
    expected = collect_outputs(scans, 1)
    np.testing.assert_equal(collect_outputs(scans, 2), expected)

    # On one core, the first thread cancels most tasks before they start, and runs them itself.
    monkeypatch.setattr("concurrent.futures.Future.cancel", lambda _: False)
    np.testing.assert_equal(collect_outputs(scans, 2), expected)


def test_partitions_run_concurrently():
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_partition(index, partition):
        barrier.wait()
        return index, partition

    with BackgroundExecutor() as executor:
        results = run_partitioned(executor, wait_for_other_partition, 6)
    assert results == [(index // 3, slice(index, index + 1)) for index in range(6)]


def test_calling_thread_runs_all_partitions_if_executor_is_busy():
    is_released = threading.Event()
    with BackgroundExecutor() as executor:
        executor.submit(is_released.wait, 60)
        thread_ids = run_partitioned(executor, lambda *_: threading.get_ident(), 2)
        is_released.set()
    assert set(thread_ids) == {threading.get_ident()}


def test_context_manager_ends_second_thread_and_propagates_exception(simulated):
    earlier_threads = set(threading.enumerate())
    with pytest.raises(KeyError), Segmenter(device="cpu", threads=2) as segmenter:
        for scan in simulated[:2]:
            segmenter(scan.points, scan.pose)
        (thread,) = set(threading.enumerate()) - earlier_threads
        raise KeyError
    assert not thread.is_alive()


@pytest.mark.parametrize("thread_count", [1, 2])
def test_closed_segmenter_raises_and_keeps_results_valid(simulated, thread_count):
    segmenter, points = Segmenter(device="cpu", threads=thread_count), simulated[0].points
    result = segmenter(points)
    segmenter.close()
    segmenter.close()
    assert result.label.all()
    for call in (
        *(segmenter.get_map, segmenter.reset, segmenter.warm_up, segmenter.change),
        *(lambda: segmenter(points), lambda: segmenter.sensor),
    ):
        with pytest.raises(LidarsegError, match="closed"):
            call()


def test_duplicate_points_give_the_same_pixel_in_any_order_of_partitions():
    points = np.float32([[5, 0, 0, intensity] for intensity in range(3)])
    ranges, pixels = np.full(3, 5, np.float32), np.zeros(3, np.int32)
    for order in permutations(range(3)):
        keys = np.full(2, EMPTY_KEY)
        insert_points(points.ravel(), np.uint32(order), ranges, pixels, keys)
        assert keys[1] & 0xFFFFFFFF == 0
