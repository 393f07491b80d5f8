"""Clustering of rows that lie on Dask workers: SIGN, and then exact sweeps.

`mixture` reads the model once, into `rows` of plain arrays and a `program` that can be pickled.
`search` clusters one shard, `items` joins the clusters of all, and `chain` samples exactly, with
`visit` as its part on the workers. Every task is a pure function of its arguments, and `cluster`
hands them to Dask, which can therefore repeat any that it loses.
"""
