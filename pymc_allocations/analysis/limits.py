"""Refuse what cannot fit in memory, and show the progress of what takes long."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

MAX_BYTES = 2 * 2**30
_PATIENCE = 2.0  # Seconds of silence before a progress bar appears.


def check_fits(size: float, what: str, alternative: str) -> None:
    """Raise if `size` bytes are too many for one array."""
    if size > MAX_BYTES:
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, which is too large for memory "
            f"(the limit is {MAX_BYTES / 2**30:g} GiB). {alternative}"
        )


def tracked(items: Iterable[Item], total: int, description: str, show: bool) -> Iterator[Item]:
    """Yield `items`, with a progress bar once they prove slow."""
    remaining, start = iter(items), time.monotonic()
    for done, item in enumerate(remaining, 1):
        yield item
        if show and time.monotonic() - start > _PATIENCE:
            console = Console(stderr=True)
            yield from track(remaining, description, total, done, console=console, transient=True)
