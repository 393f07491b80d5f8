"""Each site's data as a row of numbers, by which proposals tell similar sites."""

import numpy as np

from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import split_densities


def site_features(sites: Sites) -> np.ndarray:
    """Standardised observations by site; a column of zeros if no site has any of its own."""
    facts, columns = sites.facts, [np.zeros((sites.count, 1))]
    observed = [(rv, sites.densities[rv]) for rv in sites.graph.model.observed_RVs]
    seen = set()
    for summand in split_densities(sites, Dependences(sites), observed):
        data, shape = sites.values[summand.origin], facts.dimensions(summand.tensor)
        if summand.origin in seen or summand.dependence.widest != 1 or not facts.fixed(data):
            continue
        values = np.nan_to_num(np.asarray(facts.value(data), float), posinf=0, neginf=0)
        if values.shape[: len(shape)] != shape:
            continue
        seen.add(summand.origin)
        owners = np.broadcast_to(summand.dependence.owners(), shape).ravel()
        values, owners = values.reshape(len(owners), -1)[owners >= 0], owners[owners >= 0]
        counts = np.bincount(owners, minlength=sites.count)
        if np.ptp(counts) == 0:
            columns.append(values[np.argsort(owners, kind="stable")].reshape(sites.count, -1))
        else:
            means = np.zeros((sites.count, values.shape[1]))
            np.add.at(means, owners, (values - values.mean(0)) / counts[owners, None])
            columns.append(means)
    return standardised(np.hstack(columns[1:] or columns))


def standardised(features: np.ndarray) -> np.ndarray:
    features = features - features[:1].astype(float)  # A constant column is then exactly zero.
    features -= features.mean(0)
    return np.ascontiguousarray(features / features.std(0).clip(1e-300))
