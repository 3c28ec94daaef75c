"""Shards of inputs: the unit that is saved, resumed and sent to a cluster."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from parity.core.progress import announce
from parity.measure.records import REFERENCE, Item, Record, Recorder, Side

T = TypeVar("T")
Shard: TypeAlias = dict[Side, list[str]]
"""The inputs that each side has yet to run, out of one shard's."""
Done: TypeAlias = dict[Side, list[Record]]


def run_here(recorder: Recorder, shards: Sequence[Shard]) -> Generator[tuple[Shard, Done], None, None]:
    """The inputs flow on across shards, so that no thread waits at a shard's end."""
    for sides in recorder.groups(dict.fromkeys(side for shard in shards for side in shard)):
        items = [list(_items({side: shard[side] for side in sides if side in shard})) for shard in shards]
        task = ", ".join(dict.fromkeys(side.target for side in sides if side != REFERENCE)) or "reference"
        total, count = sum(map(len, items)), 0
        stream = (records for records in recorder.records((item for some in items for item in some), sides))
        with closing(stream):
            for shard, some in zip(shards, items, strict=True):
                done: Done = {}
                for _, wanted, _ in some:
                    if count % max(total // 200, 1) == 0:
                        announce(task, count, total)
                    count += 1
                    for side, record in zip(wanted, next(stream), strict=True):
                        done.setdefault(side, []).append(record)
                yield shard, done


def _items(shard: Mapping[Side, list[str]]) -> Iterator[Item]:
    for name in dict.fromkeys(name for names in sorted(shard.values(), key=len, reverse=True) for name in names):
        yield name, tuple(side for side, names in shard.items() if name in names), 0


def encode(records: object) -> bytes:
    return msgspec.msgpack.encode(
        records, enc_hook=lambda array: (array.shape, array.ravel().tolist()) if array.ndim else array.item()
    )


def decode(content: bytes, shape: type[T]) -> T:
    def array(_: object, stored: Any) -> Any:
        return np.reshape(stored[1], stored[0])

    return msgspec.msgpack.decode(content, type=shape, dec_hook=array)
