"""All that touches Dask: the default cluster, and shards that stay on their workers."""

import contextlib
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np

from pymc_allocations.samplers.sharded.program import Program, Rows

Task = Callable[..., Any]

_LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    # The worker shares this process, whose event loop waits while a kernel compiles.
    "distributed.scheduler.worker-ttl": None,
    "distributed.admin.tick.limit": "1h",
}


def require_dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise ImportError(
            "sample_sharded runs on Dask. Install it with: pip install 'pymc-allocations[dask]'"
        ) from None
    return distributed


@contextlib.contextmanager
def connected(client: Any, cores: int | None) -> Iterator[Any]:
    """The user's client, left as it is, or one of threads in this process, which is shut down.

    Kernels release the GIL, so threads run in parallel, and need neither imports nor a main guard.
    """
    if client is not None:
        yield client
        return
    distributed = require_dask()
    import dask

    with (
        dask.config.set(_SETTINGS),
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=cores,
            processes=False,
            protocol="tcp://",
            host=_LOOPBACK,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"},
            memory_limit=None,
            silence_logs=logging.ERROR,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as own,
    ):
        yield own


class _Holding:
    """The shards of one task."""

    def __init__(self, pickled: bytes) -> None:
        self.program, shards = pickle.loads(pickled)
        self.shards = [self.program.expand(rows) for rows in shards]

    def __sizeof__(self) -> int:
        # Dask then moves tasks to the rows, and not rows to the tasks.
        return sum(rows.nbytes for rows in self.shards)


def _on_shards(function: Task, holding: _Holding, pickled: bytes) -> list[tuple[Any, Any]]:
    jobs = zip(holding.shards, pickle.loads(pickled), strict=True)
    return [function(holding.program, rows, *arguments) for rows, arguments in jobs]


def _packed(pairs: list[tuple[Any, Any]], with_labels: bool) -> bytes:
    return pickle.dumps([(result, labels if with_labels else None) for result, labels in pairs])


def _packed_on_shards(function: Task, holding: _Holding, pickled: bytes, labels: bool) -> bytes:
    return _packed(_on_shards(function, holding, pickled), labels)


def _on_labels(function: Task, holding: _Holding, pairs: list[Any], pickled: bytes) -> bytes:
    jobs, argument = zip(holding.shards, pairs, strict=True), pickle.loads(pickled)
    return pickle.dumps([function(holding.program, rows, x[1], argument) for rows, x in jobs])


def _off_shards(function: Task, pickled: bytes) -> bytes:
    return pickle.dumps([function(*pickle.loads(pickled))])


class Shards:
    """Rows dealt at random. They are sent as a task's arguments, so Dask can rebuild a lost shard.

    Each thread of the cluster gets one task, with several shards. No result depends on that.

    Attributes
    ----------
    order, bounds
        Shard `s` has the rows `order[bounds[s] : bounds[s + 1]]`.
    traffic
        The bytes of all arguments and results so far.
    """

    def __init__(
        self, client: Any, program: Program, rows: Rows, count: int, rng: np.random.Generator
    ) -> None:
        self._client, self.count, self.traffic = client, count, 0
        self.order = rng.permutation(rows.count)
        self.bounds = np.arange(count + 1) * rows.count // count
        threads = sum(client.nthreads().values()) or count
        self._groups = [x.tolist() for x in np.array_split(np.arange(count), min(threads, count))]
        self._holdings: list[Any] = []
        self._kept: list[Any] = []
        shards = np.split(self.order, self.bounds[1:-1])
        for group in self._groups:
            pickled = cloudpickle.dumps((program, [rows.take(shards[x]) for x in group]))
            self._holdings.append(self._submit(_Holding, pickled))

    def close(self) -> None:
        """Free the workers' memory, even while a traceback keeps this object alive."""
        self._holdings.clear()
        self._kept.clear()

    def _submit(self, function: Task, *arguments: Any) -> Any:
        self.traffic += sum(len(x) for x in arguments if isinstance(x, bytes))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, pure=False)

    def _gather(self, futures: list[Any]) -> list[Any]:
        try:
            results = self._client.gather(futures)
        finally:
            futures.clear()
        self.traffic += sum(map(len, results))
        return [result for pickled in results for result in pickle.loads(pickled)]

    def label(
        self, function: Task, arguments: Sequence[tuple[Any, ...]], fetch: bool, keep: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """Call `function(program, rows, *arguments[shard])`, which returns a result and labels.

        The labels come back only with `fetch`. With `keep`, they wait for `given_labels`.
        """
        futures, self._kept = [], []
        for holding, group in zip(self._holdings, self._groups, strict=True):
            job = function, holding, pickle.dumps([arguments[x] for x in group])
            if keep:
                self._kept.append(self._submit(_on_shards, *job))
                futures.append(self._submit(_packed, self._kept[-1], fetch))
            else:
                futures.append(self._submit(_packed_on_shards, *job, fetch))
        results, labels = map(list, zip(*self._gather(futures), strict=True))
        return results, labels

    def given_labels(self, function: Task, argument: Any) -> list[Any]:
        """`function(program, rows, labels, argument)` on every shard."""
        jobs, pickled = zip(self._holdings, self._kept, strict=True), pickle.dumps(argument)
        return self._gather([self._submit(_on_labels, function, *job, pickled) for job in jobs])

    def elsewhere(self, function: Task, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls that need no rows."""
        pickled = map(cloudpickle.dumps, arguments)
        return self._gather([self._submit(_off_shards, function, x) for x in pickled])
