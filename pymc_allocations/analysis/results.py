"""The result of `pm.sample`, whether it is an InferenceData or a DataTree."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

Result = Any  # arviz.InferenceData under PyMC 5, xarray.DataTree under PyMC 6.


def groups_of(idata: Result) -> dict[str, xr.Dataset]:
    """The groups of a result, among which is a posterior."""
    if isinstance(idata, xr.DataTree):
        groups = {name: node.to_dataset() for name, node in idata.children.items()}
    elif callable(getattr(idata, "groups", None)):
        groups = {name: idata[name] for name in idata.groups()}
    else:
        raise TypeError(
            "The first argument must be the result of pm.sample, an InferenceData or a DataTree, "
            f"not a {type(idata).__name__}."
        )
    if "posterior" not in groups:
        raise ValueError("The result has no posterior group.")
    return groups


def result_like(idata: Result, groups: Mapping[str, xr.Dataset]) -> Result:
    """A new result of the same kind, with the same attributes."""
    if isinstance(idata, xr.DataTree):
        return xr.DataTree.from_dict({"/": idata.to_dataset(), **groups}, name=idata.name)
    return type(idata)(attrs=dict(idata.attrs), **groups)
