"""Every side's records on a data set, from the cache, an unfinished run, a cluster or this machine."""

import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from parity.core import cache
from parity.core.devices import gpu_name
from parity.core.paths import write_atomically
from parity.io.code import names_code
from parity.measure.records import REFERENCE, Record, Recorder, Side
from parity.measure.shards import Shard, decode, encode, run_here
from parity.models.job import Job


@dataclass
class Collected:
    records: dict[Side, dict[str, Record]]
    resumed: dict[Side, int]
    """How many inputs' records were on disk."""


def collect(recorder: Recorder, wanted: Mapping[Side, Sequence[str]], everything: Sequence[str]) -> Collected:
    """Each side's records on the inputs that are wanted of it. The shards are cut from `everything`."""
    case, found = recorder.reference.case, {side: dict[str, Record]() for side in wanted}
    size, chosen = case.gate.shard, {side: set(names) for side, names in wanted.items()}
    store = _Store(recorder) if not recorder.comparing or len(everything) > size else None
    shards: list[Shard] = []
    for start in range(0, len(everything), size):
        whole, shard = list(everything[start : start + size]), {}
        for side in (side for side in wanted if not chosen[side].isdisjoint(whole)):
            # The reference runs whole shards, so that targets which leave out different inputs share them.
            names = whole if side == REFERENCE else [name for name in whole if name in chosen[side]]
            if store and (saved := store.load(side, names)):
                found[side].update(zip(names, saved, strict=True))
            else:
                shard[side] = names
        shards += [shard] if shard else []
    resumed = {side: len(chosen[side] & found[side].keys()) for side in wanted}

    if case.cluster and store and shards:
        from parity.measure.cluster import run_on_cluster

        running = run_on_cluster(recorder, shards)
    else:
        running = run_here(recorder, shards)
    with closing(running):
        for shard, done in running:
            for side, records in done.items():
                if store:
                    write_atomically(store.path(side, shard[side]), encode(records))
                found[side].update(zip(shard[side], records, strict=True))
    return Collected({side: {name: found[side][name] for name in names} for side, names in wanted.items()}, resumed)


class _Store:
    """A target's records outlive only a run that did not finish: a driver or a plugin can change it unseen."""

    def __init__(self, recorder: Recorder) -> None:
        reference, pipeline = recorder.reference, recorder.pipeline
        self._samples, self._unfinished = reference.samples, _run_folder(reference.job)
        code = cache.code(*(type(part).__module__ for part in (pipeline, recorder.metric, *pipeline.stages.values())))
        readers = [cache.version(name) for name in ("opencv-python", "opencv-python-headless", "pillow")]
        conventions = pipeline.stages, recorder.case.decode, recorder.case.metric, recorder.comparing
        # The user's own code may change unseen.
        model = None if names_code(recorder.case.metric or "") else reference.weights.key
        self._key = cache.digest(model or uuid.uuid4(), conventions, readers, gpu_name(), code)
        self._keys = {name: subject.key for name, subject in recorder.subjects.items()}
        kept = reference.case.gate.cache and model
        self._lasting = cache.folder("gate-reference", self._key, lambda _: None) if kept else self._unfinished

    def path(self, side: Side, names: list[str]) -> Path:
        key = cache.digest(self._key, side, self._keys.get(side.target), *map(self._samples.digest, names))
        return (self._lasting if side == REFERENCE else self._unfinished) / key

    def load(self, side: Side, names: list[str]) -> list[Record] | None:
        try:
            records = decode(self.path(side, names).read_bytes(), list[Record])
        except (OSError, msgspec.DecodeError):
            return None
        return records if len(records) == len(names) else None


def _run_folder(job: Job) -> Path:
    """Where an unfinished run's shards lie. It may go on with another --out, or on a cluster."""
    return cache.folder("unfinished-run", cache.digest(replace(job.case, out=None, cluster=None)), lambda _: None)


def forget_unfinished(job: Job) -> None:
    shutil.rmtree(_run_folder(job), ignore_errors=True)
