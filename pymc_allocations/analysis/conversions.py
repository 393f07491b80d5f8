"""The three forms of an allocation: labels, a selection matrix, and a partition."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from pymc_allocations.memory import check_memory


def _integers(labels: Any) -> np.ndarray:
    array = np.asarray(labels)
    if array.dtype.kind not in "biuf" or not ((array >= 0) & (array % 1 == 0)).all():
        raise ValueError("Labels must be integers from 0 up.")
    return array.astype(np.int64, copy=False)


def labels_to_selection(labels: Any, n_components: int | None = None) -> Any:
    """Turn labels into one-hot rows, along a new last axis.

    Parameters
    ----------
    labels : array or DataArray
        Integers from 0 up, of any shape.
    n_components : int, optional
        By default one more than the largest label.

    Returns
    -------
    array or DataArray
        Of 8-bit integers. A DataArray gains the dim ``component``.

    Examples
    --------
    >>> pa.labels_to_selection([1, 0]).tolist()
    [[0, 1], [1, 0]]
    """
    array = _integers(labels)
    needed = int(array.max(initial=-1)) + 1
    count = needed if n_components is None else n_components
    if count < needed:
        raise ValueError(f"The label {needed - 1} needs more than {count} components.")
    check_memory(
        array.size * count,
        f"A selection matrix of {array.size:,} labels by {count:,} components",
        "Convert fewer draws at a time.",
    )
    selection = (array[..., None] == np.arange(count)).view(np.int8)
    if not isinstance(labels, xr.DataArray):
        return selection
    coords = {**labels.coords, "component": np.arange(count)}
    return xr.DataArray(selection, coords, (*labels.dims, "component"), labels.name)


def selection_to_labels(selection: Any) -> Any:
    """Turn one-hot rows, along the last axis, into labels.

    Parameters
    ----------
    selection : array or DataArray

    Returns
    -------
    array or DataArray

    Examples
    --------
    >>> pa.selection_to_labels([[0, 1], [1, 0]]).tolist()
    [1, 0]
    """
    array = np.asarray(selection)
    if not (array.ndim and ((array != 0).sum(-1) == 1).all() and (array.sum(-1) == 1).all()):
        raise ValueError("Each row of a selection matrix must hold a single 1, and else zeros.")
    if isinstance(selection, xr.DataArray):
        return selection.argmax(str(selection.dims[-1]))
    return array.argmax(-1)


def labels_to_partition(labels: Any) -> list[list[int]]:
    """List the rows of each cluster, in order of their first rows.

    Parameters
    ----------
    labels : vector of int

    Returns
    -------
    list of lists of int
        Equal for labels that differ only by a permutation.

    Examples
    --------
    >>> pa.labels_to_partition([2, 0, 2])
    [[0, 2], [1]]
    """
    array = _integers(labels)
    if array.ndim != 1:
        raise ValueError(f"A partition needs one vector of labels, not shape {array.shape}.")
    clusters: dict[int, list[int]] = {}
    for row, label in enumerate(array.tolist()):
        clusters.setdefault(label, []).append(row)
    return list(clusters.values())


def partition_to_labels(partition: Iterable[Iterable[int]]) -> np.ndarray:
    """Give each row the position of its cluster.

    Parameters
    ----------
    partition : collections of int
        Together they hold each of the rows 0, ..., n - 1 once.

    Returns
    -------
    array of int

    Examples
    --------
    >>> pa.partition_to_labels([{0, 2}, {1}]).tolist()
    [0, 1, 0]
    """
    pairs = sorted((row, label) for label, rows in enumerate(partition) for row in rows)
    if [row for row, _ in pairs] != list(range(len(pairs))):
        raise ValueError(f"A partition must hold each of the rows 0 to {len(pairs) - 1} once.")
    return np.array([label for _, label in pairs], np.int64)
