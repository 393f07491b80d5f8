"""Score other samplers on the workloads."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.peers.in_python import sample_nutpie, sample_pymc
from benchmarks.peers.in_r import sample_r
from benchmarks.peers.job import CHAINS, Job, Sampled, Skipped, rough_start
from benchmarks.scoring import Result, estimate
from benchmarks.untuned import UNTUNED, Untuned
from benchmarks.workloads import WORKLOADS

MIXTURES = ("gauss", "student", "latent_class")
PEERS: dict[str, tuple[Callable[[Job], Sampled], Sequence[str]]] = {
    "pymc": (sample_pymc, tuple(WORKLOADS)),
    "nutpie": (sample_nutpie, (*MIXTURES, *UNTUNED)),
    "bayesm": (partial(sample_r, "bayesm"), ("gauss",)),
    "jags": (partial(sample_r, "rjags"), tuple(WORKLOADS)),
    "jags-joint": (partial(sample_r, "rjags", variant="joint"), ("factorial_hmm",)),
    "nimble": (partial(sample_r, "nimble"), tuple(WORKLOADS)),
    "nimble-rj": (partial(sample_r, "nimble", variant="rj"), ("selection",)),
}


def run(peer: str, workload_name: str, seconds: float = 12, seed: int = 0, **sizes: int) -> Result:
    """Run two chains of about `seconds` CPU seconds each; `seed` sets both data and chains."""
    sampler, supported = PEERS[peer]
    workload = (WORKLOADS | UNTUNED)[workload_name](seed=seed, **sizes)
    if workload_name not in supported:
        raise Skipped(f"{peer} has no model for {workload_name}")
    rng = np.random.default_rng([seed, 1])
    shapes = {v.name: v.type.shape for v in workload.model.free_RVs}
    if isinstance(workload, Untuned):
        starts = [workload.start] * CHAINS
    else:
        starts = [rough_start(workload_name, workload.data, rng, shapes) for _ in range(CHAINS)]
    with threadpool_limits(1):
        sampled = sampler(Job(workload_name, workload, starts, seconds, seed))
    return estimate(workload, sampled.draws).result(
        peer, workload_name, sizes, sampled.cpu_seconds, sampled.setup_seconds, sampled.iterations
    )
