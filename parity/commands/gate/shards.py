"""Shards of images: the unit that is saved, cached, resumed and sent to a cluster."""

import uuid
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from parity.accuracy.metric import Predictions
from parity.commands.gate.measure import REFERENCE, Measurer, Runner, Side, Work
from parity.core import cache
from parity.core.paths import write_atomically
from parity.core.progress import announce
from parity.models.job import Job

Shard: TypeAlias = dict[Side, list[str]]
"""The images that each side has yet to run, out of one shard's."""

Done: TypeAlias = dict[Side, list[Predictions]]


@dataclass
class Collected:
    results: dict[Side, dict[str, Predictions]]
    reused: dict[Side, int]
    """How many images' results were on disk."""


def collect(measurer: Measurer, sides: Sequence[Side], names: Sequence[str]) -> Collected:
    """Each side's results on these images."""
    data, chosen = measurer.data, set(names)
    size, everything = data.case.gate.shard, data.samples.names
    found: dict[Side, dict[str, Predictions]] = {side: {} for side in sides}
    folders, keys = {side: _folder(measurer, side) for side in sides}, {side: _key(measurer, side) for side in sides}

    def path(side: Side, images: list[str]) -> Path:
        return folders[side] / cache.digest(keys[side], *(data.digests[name] for name in images))

    shards: list[Shard] = []
    for start in range(0, len(everything), size):
        whole, shard = everything[start : start + size], {}
        wanted = [name for name in whole if name in chosen]
        for side in sides if wanted else ():
            # The reference runs whole shards, so that targets which leave out different images share them.
            images = wanted if side else whole
            if (saved := _load(path(side, images))) and len(saved) == len(images):
                found[side].update(zip(images, saved, strict=True))
            else:
                shard[side] = images
        shards += [shard] if shard else []
    reused = {side: len(chosen & found[side].keys()) for side in sides}

    if data.case.cluster and shards:
        from parity.commands.gate.cluster import run_on_cluster

        running = run_on_cluster(measurer, shards)
    else:
        running = run_here(measurer, shards)
    with closing(running):
        for shard, done in running:
            for side, kept in done.items():
                write_atomically(path(side, shard[side]), msgspec.msgpack.encode(kept))
                found[side].update(zip(shard[side], kept, strict=True))
    return Collected({side: {name: found[side][name] for name in names} for side in sides}, reused)


def run_here(measurer: Measurer, shards: Sequence[Shard]) -> Generator[tuple[Shard, Done], None, None]:
    """The images flow on across shards, so that no thread waits at a shard's end."""
    groups: dict[Runner, list[Side]] = {}
    for side in dict.fromkeys(side for shard in shards for side in shard):
        groups.setdefault(measurer.runner(side), []).append(side)
    for runner, sides in groups.items():
        works = [list(_work({side: shard[side] for side in sides if side in shard})) for shard in shards]
        task = measurer.plan.name if measurer.plan and sides != [REFERENCE] else "reference"
        total, count = sum(map(len, works)), 0
        with closing(runner(one for work in works for one in work)) as stream:  # type: ignore[type-var]
            for shard, work in zip(shards, works, strict=True):
                done: Done = {}
                for _, wanted in work:
                    if count % max(total // 200, 1) == 0:
                        announce(task, count, total)
                    count += 1
                    for side, kept in zip(wanted, next(stream), strict=True):
                        done.setdefault(side, []).append(kept)
                yield shard, done


def _work(shard: Mapping[Side, list[str]]) -> Iterator[Work]:
    """The longest list holds the others' images, in the same order."""
    for name in max(shard.values(), key=len, default=[]):
        yield name, tuple(side for side, names in shard.items() if name in names)


def _load(path: Path) -> list[Predictions] | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=list[Predictions])
    except (OSError, msgspec.DecodeError):
        return None


def _key(measurer: Measurer, side: Side) -> str:
    if not side:
        return measurer.data.key
    if measurer.engine is None:  # The user's program may have changed unseen.
        return uuid.uuid4().hex
    return cache.digest(measurer.data.key, side, measurer.plan, measurer.target.device, model_hash(measurer))


def model_hash(measurer: Measurer) -> str:
    if measurer.engine is None:
        return ""
    artifact, graph = measurer.data.reference.job.artifact, measurer.engine.graph
    return graph.digest if graph else artifact.digest if artifact else ""


def _folder(measurer: Measurer, side: Side) -> Path:
    """A target's results outlive only a run that did not finish: a driver or a plugin can change it unseen."""
    data = measurer.data
    if side or not data.case.gate.cache or data.reference.weights.key is None:
        return run_folder(data.reference.job)
    return cache.folder("gate-reference", data.key, lambda _: None)


def run_folder(job: Job) -> Path:
    """Where an unfinished run's shards lie. It may go on with another --out, or on a cluster."""
    return cache.folder("gate-run", cache.digest(replace(job.case, out=None, cluster=None)), lambda _: None)
