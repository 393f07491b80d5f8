"""Independent runs on several processes, under one progress bar."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ProcessPoolExecutor, wait
from typing import Any, TypeVar

import cloudpickle
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from threadpoolctl import threadpool_limits

Outcome = TypeVar("Outcome")
# A job takes its argument, and a function to call with the share of the work that is done.
Job = Callable[[Any, Callable[[float], None]], Outcome]

# Forked workers inherit what is compiled. Elsewhere forking is unsafe, and they compile again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_REFRESH_SECONDS = 0.1

_adopted: list[Any] = []  # In a worker: the job, and the memory that it shares with the parent.


class _Portable:
    """A job that a spawned process can receive, although a model's graphs need cloudpickle."""

    def __init__(self, job: Job[Any]) -> None:
        self.job = job

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.job)

    def __setstate__(self, state: bytes) -> None:
        self.job = cloudpickle.loads(state)


def _adopt(*shared: Any) -> None:
    _adopted[:] = shared


def _work(index: int, argument: Any) -> Any:
    portable, shares, stop = _adopted

    def report(share: float) -> None:
        if stop.value:
            raise CancelledError
        shares[index] = share

    return _on_one_thread(portable.job, argument, report)


def _on_one_thread(job: Job[Outcome], argument: Any, report: Callable[[float], None]) -> Outcome:
    with threadpool_limits(1):  # The rounding of a product depends on the number of threads.
        return job(argument, report)


def run_all(
    job: Job[Outcome], arguments: Sequence[Any], cores: int, progressbar: bool, quantity: str
) -> Iterator[Outcome]:
    """The outcome for each argument, in order. The bars call their shares `quantity`."""
    label = TextColumn(f"{{task.description}}, {quantity} {{task.completed:.4f}}")
    # A thread that refreshed the bars would make forking unsafe.
    with Progress(
        label, BarColumn(), TimeElapsedColumn(), auto_refresh=False, disable=not progressbar
    ) as progress:
        bars = [progress.add_task(f"chain {i}", total=1.0) for i in range(len(arguments))]
        if cores == 1:
            for bar, argument in zip(bars, arguments, strict=True):

                def report(share: float, bar: Any = bar) -> None:
                    progress.update(bar, completed=share, refresh=True)

                yield _on_one_thread(job, argument, report)
            return
        context = multiprocessing.get_context(START_METHOD)
        shares, stop = context.RawArray("d", len(arguments)), context.RawValue("b", 0)
        with ProcessPoolExecutor(cores, context, _adopt, (_Portable(job), shares, stop)) as pool:
            try:
                futures = [pool.submit(_work, *pair) for pair in enumerate(arguments)]
                while futures:
                    is_done = wait(futures[:1], _REFRESH_SECONDS).done
                    for bar, share in zip(bars, shares, strict=True):
                        progress.update(bar, completed=share)
                    progress.refresh()
                    if is_done:
                        yield futures.pop(0).result()
            finally:
                stop.value = 1  # After an error or an interrupt, runs end at their next report.
