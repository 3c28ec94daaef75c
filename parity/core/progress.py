"""Progress of long work, for whichever front is listening."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Listener: TypeAlias = Callable[[str, int, int], None]
"""Called with the task, the steps done and the steps in all (0 if unknown)."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(task: str, done: int = 0, total: int = 0) -> None:
    if listener := _listener.get():
        listener(task, done, total)


def track(task: str, items: Collection[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        announce(task, done, len(items))
        yield item
