"""Sequential Monte Carlo from the prior to the posterior.

`split` reads a model as a prior and a likelihood, and `prior` draws the first particles.
`tempering` raises the likelihood's power in stages, in each of which `mutation` moves the labels
and `walk` the continuous variables. `report` describes the runs, and `sample` is the entry point.
"""
