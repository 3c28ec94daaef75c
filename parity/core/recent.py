"""Holding the latest results in memory, up to a size."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from parity.core.tensors import Tensors, bytes_of


class Recent:
    """What it returns is shared, and must not be changed."""

    def __init__(self, most_bytes: int = 1 << 26) -> None:
        self._room, self._lock = most_bytes, threading.Lock()
        self._held: OrderedDict[str, Tensors] = OrderedDict()

    def get(self, key: str, make: Callable[[], Tensors]) -> Tensors:
        with self._lock:
            if key in self._held:
                self._held.move_to_end(key)
                return dict(self._held[key])
        tensors = make()
        with self._lock:
            if self._held.setdefault(key, tensors) is tensors:
                self._room -= bytes_of(tensors)
            while self._room < 0 and len(self._held) > 1:
                self._room += bytes_of(self._held.popitem(last=False)[1])
        return dict(tensors)
