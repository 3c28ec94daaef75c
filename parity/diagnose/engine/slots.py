"""Each slot of a batch, filled with an input of its own."""

from collections.abc import Sequence
from itertools import count, islice

import numpy as np

from parity.compare.stats_sums import to_stats
from parity.core.errors import InputError, ParityError
from parity.core.results import Finding, Target
from parity.core.tensors import Tensors
from parity.diagnose.checks.outputs import error_of
from parity.diagnose.engine.shapes import find_frozen_node, frozen_finding
from parity.execute.subject import RuntimeSubject
from parity.graph.segments import Segments
from parity.io.views import view
from parity.measure.records import output_errors
from parity.models.reference import Reference
from parity.verdict.outputs import judge_repeat

_DYNAMIC_BATCH = 3
_NEARER = 3
"""A slot holds another's results if they are this many times nearer than its own."""


def slot_findings(reference: Reference, subject: RuntimeSubject, target: Target) -> list[Finding]:
    """For a fixed or a dynamic batch. Each slot must give what its input gives alone."""
    network, pipeline = subject.network, reference.pipeline
    if (size := subject.adapter.batch or subject.engine.batch_for(_DYNAMIC_BATCH)) == 1:
        return []
    if len(feeds := _different_inputs(reference, size)) < 2:
        target.notes.append("its batch was not checked, since there are no two different inputs of one shape")
        return []
    feeds = [feeds[slot % len(feeds)] for slot in range(size)]
    try:
        together = network.run(feeds)
    except ParityError as error:
        return _refusal(reference, subject, target, feeds, error)
    if subject.adapter.stage != "engine":
        return []  # Its final results on every input were compared slot by slot.

    expected = [subject.adapter.comparable(reference.outputs(one)) for one in feeds]
    errors = [error_of(pipeline, wanted, got) for wanted, got in zip(expected, together, strict=True)]
    slot = int(np.argmax(errors))
    in_batch, alone = (
        {part: to_stats(sums) for part, sums in output_errors(pipeline, expected[slot], got, "").items()}
        for got in (together[slot], network.run([feeds[slot]])[0])
    )
    if not (problem := judge_repeat(in_batch, [alone], subject.engine.loosest_precision)):
        target.notes.append(f"also run as a batch of {size}, with different inputs in its slots")
        return []
    if not subject.adapter.batch and _reference_does_too(reference, feeds, slot, expected[slot]):
        return []

    distances = [error_of(pipeline, wanted, together[slot]) for wanted in expected]
    finding = Finding(target=target.name, stage="engine", message="", evidence={"batch": size, "slot": slot})
    if _NEARER * distances[other := int(np.argmin(distances))] < errors[slot]:
        finding.cause, finding.layer = "batch-slot", _first_copy(subject, feeds, slot, other)
        finding.message = f"in a batch of {size}, slot {slot} gets the results of slot {other}"
        finding.fix = "Look for an index, offset or Reshape that was written for a batch of one."
    else:
        copies = network.run([feeds[slot]] * size)[slot]
        on_mates = _NEARER * error_of(pipeline, expected[slot], copies) < errors[slot]
        what = "depends on the other inputs" if on_mates else "is wrong, though slot 0 is right for the same input"
        finding.cause = "train-mode" if on_mates else "batch-slot"
        finding.message = f"in a batch of {size}, slot {slot} {what}: {problem}"
        finding.fix = "Call model.eval() before exporting, and look for a step that reads across the batch."
    return [finding]


def _different_inputs(reference: Reference, size: int) -> list[Tensors]:
    """Of one shape. Where photos are too few, views of them stand in."""
    photos, shapes = bool(reference.samples[0].image.size), [array.shape for array in reference.example.values()]
    samples = (
        view(sample, index) for index in (count() if photos else [0]) for sample in reference.samples[: 4 * size]
    )
    alike = (feeds for feeds in map(reference.feeds, samples) if [array.shape for array in feeds.values()] == shapes)
    return list(islice(alike, size))


def _stacked(feeds: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([one[name] for one in feeds]) for name in feeds[0]}


def _reference_does_too(reference: Reference, feeds: Sequence[Tensors], slot: int, alone: Tensors) -> bool:
    """Then the first axis is no batch, but such as the length of a sequence."""
    if reference.samples[0].image.size:
        return False
    try:
        outputs = reference.forward(_stacked(feeds))
    except ParityError:
        return not reference.weights.graph or reference.graph.inputs[0].shape[:1] != (1,)
    return error_of(reference.pipeline, alone, {name: x[slot : slot + 1] for name, x in outputs.items()}) > 1e-3


def _refusal(
    reference: Reference, subject: RuntimeSubject, target: Target, feeds: Sequence[Tensors], error: ParityError
) -> list[Finding]:
    graph, size = subject.engine.graph, reference.case.imgsz
    if graph and size and (frozen := find_frozen_node(reference, graph, [(len(feeds), *size)], failed=True)):
        return [frozen_finding(target.name, *frozen)]
    if isinstance(error, InputError) and subject.adapter.batch:
        raise error
    if _reference_does_too(reference, feeds, 0, reference.outputs(feeds[0])):
        return []
    message = f"it declares a dynamic batch, but fails on a batch of {len(feeds)}: {error}"
    fix = "Export it with a dynamic batch axis throughout, or with a fixed batch."
    return [Finding(target=target.name, stage="engine", cause="frozen-shape", message=message, fix=fix)]


def _first_copy(subject: RuntimeSubject, feeds: Sequence[Tensors], slot: int, other: int) -> str | None:
    """The node after which the two slots stay the same."""
    if (graph := subject.engine.graph) is None:
        return None
    names = [name for name in graph.producer if name in graph.activations]
    same = {
        name: np.array_equal(tensor[slot], tensor[other]) and bool(np.ptp(tensor[slot].astype(np.float32)))
        for some in Segments(graph, names)(subject.adapter.inputs(feeds))
        for name, tensor in some.items()
        if isinstance(tensor, np.ndarray) and tensor.shape[:1] == (len(feeds),) and tensor.dtype.kind == "f"
    }
    return next((graph.producer[name].name for name in names if same.get(name)), None)
