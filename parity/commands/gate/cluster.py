"""The same shards on a Dask cluster, whose workers have Parity and see the same files at the same paths."""

import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import replace

import msgspec

from parity.accuracy.metric import Predictions
from parity.commands.gate.data import GateData, digests
from parity.commands.gate.measure import Measurer, Side
from parity.commands.gate.shards import Done, Shard, run_here
from parity.core import cache
from parity.core.errors import InputError, ParityError, one_line
from parity.core.progress import announce
from parity.execute.plan import TargetPlan
from parity.models.job import Job
from parity.models.reference import Reference

_CONNECT_SECONDS, _PATIENCE_SECONDS = 10, 60

_turn = threading.Lock()
_open: dict[str, Measurer] = {}
"""On a worker: the one target that it holds open between shards."""


def run_on_cluster(measurer: Measurer, shards: Sequence[Shard]) -> Generator[tuple[Shard, Done], None, None]:
    """Shards come back as they finish. Dask runs a dead worker's shards again on another."""
    data, address = measurer.data, measurer.data.case.cluster
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--cluster needs Dask: install Parity's `cluster` extra") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--cluster {address}: cannot reach a Dask scheduler ({one_line(error)})") from error
    with client:
        common = client.id, data.reference.job.anchored(), measurer.plan, _identity(data)
        pending = {
            client.submit(run_shard, *common, [*shard.items()], _contents(data.digests, shard), pure=False): shard
            for shard in shards
        }
        staffed = time.monotonic()
        while pending:
            announce(f"on {address}", len(shards) - len(pending), len(shards))
            for future in [future for future in pending if future.done()]:
                try:
                    # Its worker may die before the result is fetched; then it is pending again.
                    done = msgspec.msgpack.decode(
                        future.result(_CONNECT_SECONDS), type=list[tuple[Side, list[Predictions]]]
                    )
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
    run: str, job: Job, plan: TargetPlan | None, identity: str, sides: list[tuple[Side, list[str]]], contents: str
) -> bytes:
    """Runs on a worker, one shard at a time, since a shard uses all of its cores."""
    shard: Shard = {tuple(side): names for side, names in sides}
    with _turn:
        if run not in _open:
            _open.clear()
            _open[run] = Measurer(GateData(Reference(replace(job))), plan)
        measurer = _open[run]
        samples = measurer.data.reference.samples
        names = [name for name in max(shard.values(), key=len) if name in samples.paths]
        if _identity(measurer.data) != identity or _contents(digests(samples.only(names)), shard) != contents:
            raise InputError("a worker's weights, deployed model or images are not the same as this machine's")
        return msgspec.msgpack.encode([entry for _, done in run_here(measurer, [shard]) for entry in done.items()])


def _identity(data: GateData) -> str:
    artifact = data.reference.job.artifact
    return cache.digest(data.reference.weights.content, data.evaluated.pipeline.stages, artifact and artifact.digest)


def _contents(known: dict[str, str], shard: Shard) -> str:
    return cache.digest(*(known.get(name) for name in max(shard.values(), key=len)))
