"""Refuse what cannot fit in memory, before it is made."""

import math
import os

MAX_ARRAY_BYTES = 2 * 2**30


def half_of_memory() -> float:
    """In bytes: the limit for the draws of a whole run."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    except (AttributeError, ValueError):  # Not every system tells.
        return math.inf


def check_memory(size: float, what: str, remedy: str, limit: float = MAX_ARRAY_BYTES) -> None:
    """Raise if `size` bytes are more than `limit`."""
    if size > limit:
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, which is too large for memory "
            f"(the limit is {limit / 2**30:,.1f} GiB). {remedy}"
        )
