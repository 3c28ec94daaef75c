"""The same shards on a Dask cluster, whose workers have Parity and see the same files at the same paths."""

import threading
import time
import uuid
from collections.abc import Generator, Sequence
from dataclasses import replace

from parity.core import cache
from parity.core.errors import InputError, ParityError, one_line
from parity.core.progress import announce
from parity.execute.plan import TargetPlan
from parity.execute.user_code import open_subject
from parity.measure.records import Record, Recorder, Side
from parity.measure.shards import Done, Shard, decode, encode, run_here
from parity.models.job import Job
from parity.models.reference import Reference

_CONNECT_SECONDS, _PATIENCE_SECONDS = 10, 60

_turn = threading.Lock()
_open: dict[str, Recorder] = {}
"""On a worker: the targets that it holds open between shards."""


def run_on_cluster(recorder: Recorder, shards: Sequence[Shard]) -> Generator[tuple[Shard, Done], None, None]:
    """Shards come back as they finish. Dask runs a dead worker's shards again on another."""
    reference, address = recorder.reference, recorder.reference.case.cluster
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--cluster needs Dask: install Parity's `cluster` extra") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--cluster {address}: cannot reach a Dask scheduler ({one_line(error)})") from error
    with client:
        plans = [subject.plan for subject in recorder.subjects.values()]
        common = uuid.uuid4().hex, reference.job.anchored(), plans, recorder.comparing
        pending = {
            client.submit(run_shard, *common, [*shard.items()], _identity(recorder, shard), pure=False): shard
            for shard in shards
        }
        staffed = time.monotonic()
        while pending:
            announce(f"on {address}", len(shards) - len(pending), len(shards))
            for future in [future for future in pending if future.done()]:
                try:
                    # Its worker may die before the result is fetched; then it is pending again.
                    done = decode(future.result(_CONNECT_SECONDS), list[tuple[Side, list[Record]]])
                except TimeoutError:
                    continue
                except ParityError:
                    raise
                except Exception as error:  # Dask's own, or anything that a worker raised.
                    raise ParityError(f"--cluster {address}: a shard failed ({one_line(error)})") from error
                yield pending.pop(future), dict(done)
            if client.nthreads():
                staffed = time.monotonic()
            elif time.monotonic() - staffed > _PATIENCE_SECONDS:
                raise ParityError(f"--cluster {address}: it has no workers; run again to resume once it has")
            time.sleep(0.1 if pending else 0)


def run_shard(
    run: str, job: Job, plans: list[TargetPlan], comparing: bool, sides: list[tuple[Side, list[str]]], identity: str
) -> bytes:
    """Runs on a worker, one shard at a time, since a shard uses all of its cores."""
    shard: Shard = {Side(target, tuple(stages)): names for (target, stages), names in sides}
    with _turn:
        if run not in _open:
            _open.clear()
            reference = Reference(replace(job))
            _open[run] = Recorder(reference, [open_subject(reference, plan) for plan in plans], comparing)
        if _identity(recorder := _open[run], shard) != identity:
            raise InputError("a worker's weights, deployed model or images are not the same as this machine's")
        return encode([entry for _, done in run_here(recorder, [shard]) for entry in done.items()])


def _identity(recorder: Recorder, shard: Shard) -> str:
    reference, artifact = recorder.reference, recorder.reference.job.artifact
    names = sorted({name for names in shard.values() for name in names}.intersection(reference.samples.names))
    model = reference.weights.content, recorder.pipeline.stages, artifact and artifact.digest
    return cache.digest(model, *map(reference.samples.digest, names))
