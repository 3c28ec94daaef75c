"""Working ahead on threads."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

MOST_LANES = 4
"""Whole images side by side use cores better than threads within an operator, but each lane takes its own memory."""


def ahead(
    function: Callable[[T], U],
    items: Iterable[T],
    threads: int,
    depth: int = 0,
    setup: Callable[[], object] | None = None,
) -> Iterator[U]:
    """`map` on threads, in order, with only a few results waiting at a time so that memory stays flat."""
    pool, waiting = ThreadPoolExecutor(threads, initializer=setup), deque[Future[U]]()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > (depth or 2 * threads):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def side_by_side(function: Callable[[T], U], items: Iterable[T], lanes: int) -> Iterator[U]:
    """`ahead`, with PyTorch's threads shared out among the lanes if it is loaded."""
    if (torch := sys.modules.get("torch")) is None:
        yield from ahead(function, items, lanes)
        return
    threads = torch.get_num_threads()
    try:
        yield from ahead(function, items, lanes, setup=partial(torch.set_num_threads, max(1, threads // lanes)))
    finally:
        torch.set_num_threads(threads)
