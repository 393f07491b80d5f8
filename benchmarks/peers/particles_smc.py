"""The binary SMC of the `particles` package, set up as in its own script for the Boston data.

`benchmarks.smc` runs this file with an interpreter that has `particles`. It takes a request and
prints an answer, both as JSON: the problem if the request is null, else a result for each seed.
"""

import contextlib
import json
import math
import sys
import time

import numpy as np
import particles
from particles import binary_smc, datasets, distributions, smc_samplers


def boston() -> binary_smc.BayesianVS:
    """An intercept, 13 main effects, their products and their squares: 104 covariates."""
    dataset = datasets.Boston()
    raw, columns = dataset.raw_data, []
    for i, name in enumerate(dataset.predictor_names):
        squares = [] if name == "CHAS" else [raw[:, i] ** 2]  # CHAS is binary.
        columns += [raw[:, i], *squares, *(raw[:, i] * raw[:, j] for j in range(i))]
    x = np.column_stack([np.ones(len(raw)), *(column - column.mean() for column in columns)])
    prior = distributions.IID(binary_smc.Bernoulli(0.5), x.shape[1])
    return binary_smc.BayesianVS(data=(x, np.log(raw[:, -1])), prior=prior, jitted=True)


def run(model: binary_smc.BayesianVS, seed: int, chains: int, length: int) -> dict:
    np.random.seed(seed)  # noqa: NPY002 (the package draws from the global generator)
    model.loglik(model.prior.rvs(size=2))  # Compile before the clock starts.
    move = smc_samplers.MCMCSequenceWF(mcmc=binary_smc.BinaryMetropolis(), len_chain=length)
    smc = particles.SMC(fk=smc_samplers.AdaptiveTempering(model, True, length, move), N=chains)
    began = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        smc.run()
    seconds, nu, n = time.process_time() - began, model.nu, model.n
    # The package's likelihood leaves out this constant.
    omitted = math.lgamma((nu + n) / 2) - math.lgamma(nu / 2) - n / 2 * math.log(math.pi)
    omitted += nu / 2 * math.log(nu * float(model.lamb[0]))
    inclusion = np.average(smc.X.theta, weights=smc.W, axis=0).tolist()
    return {"seconds": seconds, "inclusion": inclusion, "evidence": smc.logLt + omitted}


if __name__ == "__main__":
    model, request = boston(), json.loads(sys.argv[1])
    if request:
        print(json.dumps([run(model, seed, *request["size"]) for seed in request["seeds"]]))
    else:
        names = ("x", "y", "nu", "lamb", "iv2")
        print(json.dumps({name: np.squeeze(getattr(model, name)).tolist() for name in names}))
