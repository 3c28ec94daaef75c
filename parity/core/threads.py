"""Reading ahead on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def ahead(function: Callable[[T], U], items: Iterable[T], threads: int, depth: int = 0) -> Iterator[U]:
    """`map` on threads, in order, with only a few results waiting at a time so that memory stays flat."""
    pool, waiting = ThreadPoolExecutor(threads), deque[Future[U]]()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > (depth or 2 * threads):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
