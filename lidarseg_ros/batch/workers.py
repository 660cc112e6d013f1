"""Tasks spread over local processes or a Ray cluster. A killed worker fails only its task."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

from lidarseg_ros.batch.tasks import Outcome, Task, run_task
from lidarseg_ros.errors import require_extra, wrap_errors
from lidarseg_ros.io.temporary import remove_stale_directories

_WORKER_DIED = Outcome(error_message="its worker died")


def _initialise_worker() -> None:
    """Leave SIGINT to the parent process, and exit when the parent does, even by SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _create_worker() -> ProcessPoolExecutor:
    """Return a pool of one process: a pool fails all its tasks when any process dies."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _initialise_worker)


def run_locally(tasks: Sequence[Task], jobs: int) -> Iterator[tuple[Task, Outcome]]:
    pending, idle = list(tasks)[::-1], [_create_worker() for _ in range(jobs)]
    running: dict[Future[Outcome], tuple[Task, ProcessPoolExecutor]] = {}
    try:
        while pending or running:
            while pending and idle:
                try:
                    future = idle[-1].submit(run_task, pending[-1])
                    running[future] = pending.pop(), idle.pop()
                except BrokenProcessPool:
                    idle[-1] = _create_worker()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, worker = running.pop(future)
                idle.append(worker)
                error = future.exception()
                if error is None:
                    yield task, future.result()
                else:
                    has_died = isinstance(error, BrokenProcessPool)
                    yield task, _WORKER_DIED if has_died else Outcome(error_message=repr(error))
    finally:
        for process in multiprocessing.active_children():
            process.kill()
            process.join()
        for task in tasks:
            remove_stale_directories(task.output)
        for directory in {task.output.parent for task in tasks}:
            remove_stale_directories(directory)


def run_on_ray(tasks: Sequence[Task], address: str) -> Iterator[tuple[Task, Outcome]]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with require_extra("ray", "--cluster"):
        import ray
    with wrap_errors(f"--cluster {address}", RuntimeError):
        ray.init(address, logging_level=logging.ERROR, include_dashboard=False)
    try:
        settings = tasks[0].settings
        resources: dict = {"num_cpus": settings.threads, "num_gpus": int(settings.device == "cuda")}
        remote = ray.remote(max_retries=1, **resources)(run_task)
        running = {remote.remote(task): task for task in tasks}
        while running:
            (finished,), _ = ray.wait([*running])
            try:
                outcome = ray.get(finished)
            except ray.exceptions.RayError as error:
                has_raised = isinstance(error, ray.exceptions.RayTaskError)
                outcome = (
                    Outcome(error_message=str(error).splitlines()[-1])
                    if has_raised
                    else _WORKER_DIED
                )
            yield running.pop(finished), outcome
    finally:
        ray.shutdown()
