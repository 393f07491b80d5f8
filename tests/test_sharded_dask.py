"""The sharded sampler on real Dask clusters of this machine."""

import logging
import os
import signal
import sys
import threading
import time

import distributed
import numpy as np
import psutil
import pytest

import pymc_allocations as pa
from pymc_allocations.samplers.sharded import chain, local
from tests.partitions import clustering, robust
from tests.test_sharded import IN_PLACE, blobs


def run(model, **options):
    options = {"tune": 3, "shards": 4, "random_seed": 5, "progressbar": False} | options
    return pa.sample_sharded(model["z"], 8, model=model, **options)["posterior"]


def assert_same(first, second):
    for name, values in first.data_vars.items():
        np.testing.assert_array_equal(values, second[name])


def during_sweep(monkeypatch, number, action):
    """Call `action` just before that sweep of the next run."""
    advance, sweeps = chain.Chain.advance, iter(range(10**6))

    def hooked(*arguments, **options):
        if next(sweeps) == number:
            action()
        advance(*arguments, **options)

    monkeypatch.setattr(chain.Chain, "advance", hooked)


def listening():
    sockets = psutil.Process().net_connections("inet")
    return {x.laddr for x in sockets if x.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def model():
    return blobs(800)[0]


@pytest.fixture(scope="module")
def expected(model):
    return run(model, client=IN_PLACE)


@pytest.mark.parametrize("cores", [1, 3])
def test_one_seed_gives_one_result_on_any_number_of_threads(model, expected, cores):
    assert_same(run(model, cores=cores, progressbar=True), expected)


def test_another_seed_gives_another_result(model, expected):
    assert not np.array_equal(run(model, client=IN_PLACE, random_seed=6)["mu"], expected["mu"])


@pytest.mark.filterwarnings("ignore:.*used all its components")
def test_a_killed_worker_loses_nothing(monkeypatch):
    # Nothing is conjugate, so compiled graphs travel, and workers hold labels between tasks.
    model = clustering("pitman_yor", robust).model
    expected, killed = run(model, client=IN_PLACE), []
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        likelihood, calls = chain.Chain._likelihood, iter(range(10**6))

        def kill_one_and_go_on(self, point):
            if self._sweeps == 6 and not next(calls):
                holder = next(x for x, keys in client.has_what().items() if "_Holding" in str(keys))
                killed.append(client.run(os.getpid)[holder])
                os.kill(killed[0], signal.SIGKILL)
            return likelihood(self, point)

        monkeypatch.setattr(chain.Chain, "_likelihood", kill_one_and_go_on)
        assert_same(run(model, client=client), expected)
        assert killed and killed[0] not in client.run(os.getpid).values()
        # The user's cluster is still running, and holds nothing of ours.
        deadline = time.monotonic() + 20
        while any(client.has_what().values()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(client.has_what().values())


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_the_default_cluster_keeps_to_loopback_and_is_shut_down(model, error, monkeypatch):
    before, threads, seen = listening(), set(threading.enumerate()), {}

    def look_and_fail():
        [scheduler] = [x for x in distributed.Scheduler._instances if x.status.name == "running"]
        seen.update(scheduler=scheduler, sockets=listening() - before)
        seen.update(pages=scheduler.http_application.applications)
        raise error

    during_sweep(monkeypatch, 2, look_and_fail)
    with pytest.raises(error):
        run(model, cores=2)
    assert {x.ip for x in seen["sockets"]} == {"127.0.0.1"}
    assert not seen["pages"], "a dashboard was served"
    assert seen["scheduler"].status.name == "closed" and listening() == before
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith("Dask-Default"):
            thread.join(10)
            assert not thread.is_alive()


def test_an_error_on_a_worker_reaches_the_user(model, monkeypatch):
    before = listening()
    monkeypatch.setattr(local.Local, "sweep", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(model, cores=1)
    assert listening() == before


def test_without_dask_the_error_gives_the_install_command(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"pip install 'pymc-allocations\[dask\]'"):
        run(model)


def test_a_client_must_be_a_client(model):
    with pytest.raises(TypeError, match=r"distributed\.Client, not 'workers'"):
        run(model, client="workers")
