"""Jobs that prepare side by side, each in its own process, and then take turns on the card."""

import contextlib
import multiprocessing
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Shared(NamedTuple):
    room: Any
    """Admits as many jobs as can prepare at once."""
    card: Any
    """Held while timing."""
    rows: Any
    barrier: Any

    def wait_for_all(self, seconds: float | None = None) -> None:
        with contextlib.suppress(threading.BrokenBarrierError):  # A process that died never arrives.
            self.barrier.wait(seconds)


def rows_of(run: Callable[..., None], jobs: Sequence[tuple[Any, ...]], at_once: int = 0) -> list[dict[str, Any]]:
    """Calls `run(*job, shared)` for each job, and returns the rows that they add. By default there is room for all."""
    processes = multiprocessing.get_context("spawn")
    with processes.Manager() as manager:
        room, barrier = manager.Semaphore(at_once or len(jobs)), manager.Barrier(len(jobs) or 1)
        shared = Shared(room, manager.Lock(), manager.list(), barrier)
        workers = [processes.Process(target=run, args=(*job, shared)) for job in jobs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return list(shared.rows)
