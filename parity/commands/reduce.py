"""`parity reduce`: the smallest graph that a runtime gets wrong, as files for a bug report."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parity.backends import BACKENDS
from parity.backends.base import Backend, Engine
from parity.core.case import Precision
from parity.core.errors import InputError
from parity.core.tensors import ShapeRange, Tensors, to_numpy
from parity.core.words import plural
from parity.diagnose.reduce.script import script
from parity.diagnose.reduce.search import Failure, Reduction
from parity.execute.plan import TargetPlan, plan_targets
from parity.graph.model import Graph
from parity.graph.replay import Replay
from parity.graph.storage import save_graph
from parity.io.out import OutFolder
from parity.models.adapter import adapter_for
from parity.models.artifact import ONNX
from parity.models.reference import Reference
from parity.models.source import ModelSource

FOLDER = "reduced"
_INPUTS = 4


@dataclass(frozen=True)
class Reduced:
    summary: str
    nodes: tuple[str, ...] = ()
    """Empty if the runtime computes the graph as it is written."""
    folder: Path | None = None
    builds: int = 0


class _PartSource(ModelSource):
    def __init__(self, reference: Reference, graph: Graph, feeds: Tensors) -> None:
        super().__init__(reference, graph)
        self._shapes = [feeds[spec.name].shape for spec in graph.inputs]

    def input_ranges(self) -> list[ShapeRange]:
        return [ShapeRange(shape, shape, shape) for shape in self._shapes]


def only_target(reference: Reference, command: str) -> TargetPlan:
    """The one target that builds from ONNX, for a command that builds it again and again."""
    job = reference.job
    if job.artifact and job.artifact.format != ONNX:
        raise InputError(f"`parity {command}` builds from ONNX; give the file that {job.artifact.path} was made from")
    plans = plan_targets(job)
    if len(plans) > 1:
        raise InputError(f"`parity {command}` takes one target; give one --backend and one --precision")
    if plans[0].unavailable or not BACKENDS.load(plans[0].backend).runs_onnx:
        raise InputError(f"{plans[0].backend}: {plans[0].unavailable or 'it cannot run an ONNX graph'}")
    return plans[0]


def reduce(reference: Reference) -> Reduced:
    out = OutFolder(reference.job.out)
    out.clear(f"{FOLDER}/")
    plan = only_target(reference, "reduce")
    backend, graph = BACKENDS.load(plan.backend)(reference.case), ModelSource(reference).graph_at(plan.precision)
    if plan.backend == "tensorrt" and reference.case.tensorrt.builder_flags:
        raise InputError("`parity reduce` needs a graph that states its precision; leave `builder_flags` out")

    def as_written(feeds: Tensors) -> Tensors:
        return {name: to_numpy(tensor) for name, tensor in Replay(graph).run(feeds).items()}

    def open_engine(part: Graph, feeds: Tensors) -> Engine:
        return backend.engine(_PartSource(reference, part, feeds), _precision(plan, part))

    adapter, builds = adapter_for(reference, graph.inputs, as_written, graph, "the deployment"), 0
    samples = reference.samples[: reference.case.limit or _INPUTS]
    for sample in samples:
        reduction = Reduction(graph, adapter.inputs([reference.feeds(sample)]), open_engine)
        failure = reduction.run()
        builds += reduction.builds
        if failure:
            summary = _summary(backend, failure, len(reduction.parts.nodes), sample.name)
            _write(out, failure, script(failure, summary=summary, **_runtime(backend, failure, plan)))
            return Reduced(summary, failure.part.nodes, out.root / FOLDER, builds)
    return Reduced(
        f"{backend.describe()} computes the graph as it is written on {plural(len(samples), 'input')}, so there is "
        "nothing to reduce. If its results are wrong, the fault is in the graph: `parity run` names it.",
        builds=builds,
    )


def _precision(plan: TargetPlan, part: Graph) -> Precision:
    return "tf32" if plan.precision == "tf32" else part.precision


def _summary(backend: Backend, failure: Failure, total: int, sample: str) -> str:
    graph, nodes = failure.part.graph, failure.part.nodes
    names = ", ".join(f"{name} ({graph.by_name[name].op_type})" for name in nodes[:4]) + ", ..." * (len(nodes) > 4)
    wrong = f"its error is {failure.error:.3g} of the signal, and rounding explains {failure.limit:.2g}"
    where = f"{len(nodes)} of {total} nodes, {names}, with {sample}"
    return f"{backend.describe()} fails on {where}: {failure.refusal or wrong}"


def _runtime(backend: Backend, failure: Failure, plan: TargetPlan) -> dict[str, Any]:
    """What the script needs to run the graph as the backend did."""
    if backend.name == "onnxruntime":
        named = backend.case.onnxruntime.providers
        cuda = backend.describe().endswith("cuda")
        return {"runtime": backend.name, "providers": list(named or [f"{'CUDA' if cuda else 'CPU'}ExecutionProvider"])}
    if backend.name != "tensorrt":
        return {"runtime": backend.name}
    from parity.backends.tensorrt import build, library

    recipe = build.Recipe(failure.part.graph, _precision(plan, failure.part.graph))
    flagged = recipe.precision == "tf32" or (recipe.weakly_typed and recipe.precision != "fp32")
    return {
        "runtime": "tensorrt-rtx" if library.is_rtx() else "tensorrt",
        "strongly_typed": not recipe.weakly_typed,
        "flags": f"{recipe.precision}=True" if flagged else "",
    }


def _write(out: OutFolder, failure: Failure, text: str | None) -> None:
    save_graph(failure.part.graph, out.claim(f"{FOLDER}/model.onnx"))
    for name, tensors in (("inputs", failure.part.feeds), ("expected", failure.expected)):
        # `np.savez` takes names as keywords, and so cannot take a tensor called `file`.
        with zipfile.ZipFile(out.claim(f"{FOLDER}/{name}.npz"), "w", zipfile.ZIP_DEFLATED) as archive:
            for key, array in tensors.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    if text:
        out.claim(f"{FOLDER}/reproduce.py").write_text(text)
