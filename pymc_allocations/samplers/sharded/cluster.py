"""All that touches Dask: the default cluster, and shards that stay on their workers."""

import contextlib
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pymc_allocations.samplers.sharded.program import Program, Rows
from pymc_allocations.samplers.sharded.visit import Shard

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
        program, shards = pickle.loads(pickled)
        self.shards = [Shard(program, program.expand(rows)) for rows in shards]

    def __sizeof__(self) -> int:
        # Dask then moves tasks to the rows, and not rows to the tasks.
        return sum(shard.rows.nbytes for shard in self.shards)


def _label(holding: _Holding, pickled: bytes) -> list[tuple[Any, Any]]:
    function, arguments = pickle.loads(pickled)
    return [function(shard, *own) for shard, own in zip(holding.shards, arguments, strict=True)]


def _pack(pairs: list[tuple[Any, Any]], with_labels: bool) -> bytes:
    return pickle.dumps([(result, labels if with_labels else None) for result, labels in pairs])


def _label_and_pack(holding: _Holding, pickled: bytes, with_labels: bool) -> bytes:
    return _pack(_label(holding, pickled), with_labels)


def _given_labels(holding: _Holding, pairs: list[tuple[Any, Any]], pickled: bytes) -> bytes:
    (function, argument), jobs = pickle.loads(pickled), zip(holding.shards, pairs, strict=True)
    return pickle.dumps([function(shard, labels, argument) for shard, (_, labels) in jobs])


def _call(pickled: bytes) -> bytes:
    function, arguments = pickle.loads(pickled)
    return pickle.dumps([function(*arguments)])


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
        self._last: list[Any] = []
        shards = np.split(self.order, self.bounds[1:-1])
        for group in self._groups:
            pickled = pickle.dumps((program, [rows.take(shards[x]) for x in group]))
            self._holdings += self._map(_Holding, [pickled])

    def close(self) -> None:
        """Free the workers' memory, even while a traceback keeps this object alive."""
        for futures in (self._last, self._kept, self._holdings):
            futures.clear()

    def _map(self, function: Task, *arguments: list[Any]) -> list[Any]:
        self.traffic += sum(len(x) for own in arguments for x in own if isinstance(x, bytes))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.map(function, *arguments, pure=False)

    def _gather(self, futures: list[Any]) -> list[Any]:
        # The client batches its messages, so releasing futures sooner would delay the next tasks.
        self._last = futures
        results = self._client.gather(futures)
        self.traffic += sum(map(len, results))
        return [result for pickled in results for result in pickle.loads(pickled)]

    def label(
        self, function: Task, arguments: Sequence[tuple[Any, ...]], fetch: bool, keep: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """Call `function(shard, *arguments[s])`, which returns a result and labels.

        The labels come back only with `fetch`. With `keep`, they wait for `given_labels`.
        """
        jobs = [pickle.dumps((function, [arguments[x] for x in group])) for group in self._groups]
        if keep:
            self._kept = self._map(_label, self._holdings, jobs)
            futures = self._map(_pack, self._kept, [fetch] * len(jobs))
        else:
            futures = self._map(_label_and_pack, self._holdings, jobs, [fetch] * len(jobs))
        results, labels = map(list, zip(*self._gather(futures), strict=True))
        return results, labels

    def given_labels(self, function: Task, argument: Any) -> list[Any]:
        """`function(shard, labels, argument)` on every shard."""
        jobs = [pickle.dumps((function, argument))] * len(self._groups)
        return self._gather(self._map(_given_labels, self._holdings, self._kept, jobs))

    def elsewhere(self, function: Task, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls that need no rows."""
        return self._gather(self._map(_call, [pickle.dumps((function, x)) for x in arguments]))
