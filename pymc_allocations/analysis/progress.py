"""Show the progress of what takes long."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

_PATIENCE = 2.0  # Seconds of silence before a progress bar appears.


def tracked(items: Iterable[Item], total: int, description: str, show: bool) -> Iterator[Item]:
    """Yield `items`, with a progress bar once they prove slow."""
    remaining, start = iter(items), time.monotonic()
    for done, item in enumerate(remaining, 1):
        yield item
        if show and time.monotonic() - start > _PATIENCE:
            console = Console(stderr=True)
            yield from track(remaining, description, total, done, console=console, transient=True)
