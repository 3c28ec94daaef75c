"""`parity rebuild`: whether a TensorRT engine's results depend on the kernels that its build happened to choose."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
from msgspec import Struct

from parity.commands.reduce import only_target
from parity.core import cache
from parity.core.errors import InputError
from parity.core.progress import track
from parity.core.results import Agreement
from parity.core.tensors import Tensors
from parity.diagnose.checks.outputs import error_of
from parity.execute.network import EngineStage
from parity.io.out import OutFolder
from parity.models.adapter import adapter_for
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.verdict.limits import FLOOR

FILE = "builds.json"
_INPUTS = 8
_APART = 2.0
"""Other kernels draw other rounding noise, but noise of the same size."""


class Build(Struct):
    error: float
    """The largest relative error of its outputs on one input, summed over their parts."""
    loss: float
    """How far its final results are from the reference's."""
    outputs: str
    """A hash of them."""
    tactics: dict[str, str]


class Builds(Struct):
    summary: str
    unstable: bool
    builds: list[Build]
    differing: dict[str, tuple[str, str]]
    """By node: the precision and kernel in the best build and in the worst."""


def rebuild(reference: Reference, times: int) -> Builds:
    from parity.backends.tensorrt import TensorRTBackend, layers
    from parity.backends.tensorrt.engine import BuiltEngine

    out = OutFolder(reference.job.out)
    out.clear(FILE)
    if times < 2:
        raise InputError("--times must be 2 at least")
    plan, pipeline = only_target(reference, "rebuild"), reference.pipeline
    if plan.backend != "tensorrt":
        raise InputError(f"only TensorRT times kernels when it builds, and {plan.backend} was asked for")
    recipe = TensorRTBackend(reference.case).recipe(ModelSource(reference), plan.precision)
    # A timing cache would make every build choose as the first did.
    recipe = replace(recipe, cached=False, settings=msgspec.structs.replace(recipe.settings, timing_cache=None))
    cases = [(sample, reference.trace(sample)) for sample in reference.samples[: reference.case.limit or _INPUTS]]
    builds = []
    for _ in track("building", range(times)):
        engine, first = BuiltEngine(recipe), pipeline.before.name
        network = EngineStage(
            engine, adapter_for(reference, engine.inputs, engine.run, engine.graph, "the file"), first
        )
        if network.adapter.stage != "engine":
            raise InputError("`parity rebuild` takes a graph that ends before NMS")
        outputs: list[Tensors] = [network(sample, trace) for sample, trace in cases]
        pairs = list(zip(cases, outputs, strict=True))
        agreements = (pipeline.agreement(t, pipeline.trace(sample, t[first], own)) for (sample, t), own in pairs)
        error = max(error_of(pipeline, trace["engine"], own) for (_, trace), own in pairs)
        digest = cache.digest(*(array for own in outputs for array in own.values()))
        builds.append(Build(error, sum(agreements, Agreement()).loss, digest, layers.tactics(engine.runner.layers)))
    found = compare_builds(builds, FLOOR[plan.precision])
    out.claim(FILE).write_bytes(msgspec.json.format(msgspec.json.encode(found)))
    return found


def compare_builds(builds: Sequence[Build], floor: float) -> Builds:
    best, *_, worst = sorted(builds, key=lambda build: build.error)
    nodes = dict.fromkeys([*best.tactics, *worst.tactics])
    pairs = {
        node: (best.tactics.get(node, "fused elsewhere"), worst.tactics.get(node, "fused elsewhere")) for node in nodes
    }
    differing = {node: pair for node, pair in pairs.items() if pair[0] != pair[1]}
    # A change of precision is the likeliest to matter.
    differing = dict(sorted(differing.items(), key=lambda item: item[1][0].split()[0] == item[1][1].split()[0]))
    kinds, unstable = len({build.outputs for build in builds}), worst.error > _APART * best.error + floor
    spread = f"their error runs from {best.error:.2g} to {worst.error:.2g} of the signal"
    if kinds == 1:
        summary = f"all {len(builds)} builds give the same outputs, bit for bit"
    elif unstable:
        summary = (
            f"the results depend on the build: {spread}, and they differ from the reference's by {best.loss:.1%} to "
            f"{worst.loss:.1%}. Ship the engine that you checked, or hold the kernels with a timing cache"
        )
    else:
        summary = f"{len(builds)} builds give {kinds} different outputs, but only by rounding: {spread}"
    return Builds(summary, unstable, list(builds), differing)
