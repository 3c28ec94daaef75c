"""The user's own program as a gate's target: its final results as dumps, or its code for some stages."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from parity.core.errors import InputError
from parity.core.tensors import Sample, StageFunction, Tensors, Trace, as_floats
from parity.diagnose.user_code.candidates import load_candidate
from parity.execute.plan import DUMPS, TargetPlan
from parity.execute.user_tensors import expected_specs, shaped
from parity.io.dumps import DumpFolder
from parity.models.reference import Reference


def own_stages(reference: Reference, plan: TargetPlan) -> dict[str, StageFunction]:
    pipeline, example = reference.pipeline, reference.trace(reference.samples[0])

    def run(name: str, source: StageFunction, label: str, sample: Sample, trace: Trace) -> Tensors:
        found = shaped(pipeline.stages.get(name), example[name], source(sample, trace), f"{label} on {sample.name}")
        return as_floats(found)

    sources: dict[str, Callable[[Sample, Trace], Tensors]]
    if plan.backend != DUMPS:
        sources = {name: load_candidate(reference, name) for name in plan.stages}
    else:
        folder = DumpFolder(Path(str(reference.case.dumps)).expanduser(), plan.stages)
        # Earlier dumps are in the program's own geometry, which the reference's later stages might not share.
        order = pipeline.order
        final = order[order.index("restore") :] if "restore" in order else order[-1:]
        for image in reference.samples.names:
            if absent := [name for name in final if name not in folder.stages(image)]:
                raise InputError(f"{folder.path}: the gate needs every image's {absent[0]}, and {image} has none")

        def read(name: str, sample: Sample, trace: Trace) -> Tensors:
            return folder.read(sample.name, name, expected_specs(pipeline.stages.get(name), example[name]))

        sources = {name: partial(read, name) for name in final}
    return {name: partial(run, name, source, f"your {name}") for name, source in sources.items()}
