"""Choosing among the known conventions by running a deployment on one sample.

The choice passes nothing: the deployment is then judged as strictly as any other. So where no convention fits, the
nearest one is taken, and the fault is found behind it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from parity.core.detections import PLAIN
from parity.core.errors import InputError, ParityError
from parity.core.tensors import Sample, Tensors, TensorSpec, specs_of
from parity.graph.model import Graph
from parity.graph.selection import nms_settings, suppression_in
from parity.models.adapter import rows
from parity.models.adapter.adapter import Adapter
from parity.models.adapter.assembly import Assembly
from parity.models.adapter.conventions import BEFORE_SIGMOID
from parity.models.adapter.cover import cover
from parity.models.adapter.ending import Ending
from parity.models.adapter.feeding import Feeding
from parity.models.adapter.fields import Fields
from parity.models.adapter.named import Named, read_named, unlike
from parity.models.adapter.reading import EXACT, Probe, Reading
from parity.models.adapter.thresholds import fit_thresholds
from parity.models.reference import Reference
from parity.stages.heads import ObjectnessHead
from parity.stages.preprocess import Preprocess

_CLEARLY_BETTER = 0.6
"""A convention is believed only if it leaves at most this share of the plainer reading's error."""

_RECOGNISED = 0.5
"""And only if it leaves less error than this."""


def adapter_by_shape(reference: Reference, inputs: tuple[TensorSpec, ...], what: str = "the deployment") -> Adapter:
    """For a network that is known to take and give the reference's own tensors. Nothing is run."""
    feeding = Feeding(inputs, reference.case.preprocess)
    return Adapter(feeding, Named(reference.output_specs, what), feeding.batch(reference.example))


def adapter_for(
    reference: Reference,
    inputs: tuple[TensorSpec, ...],
    run: Callable[[Tensors], Tensors],
    graph: Graph | None,
    what: str,
) -> Adapter:
    """The adapter of a deployment that takes `inputs`. `graph` is its graph, if it shows one; `what` names it."""
    plain = adapter_by_shape(reference, inputs, what)
    takes_images = isinstance(reference.pipeline.before, Preprocess)
    same_names = graph is not None and [x.name for x in graph.outputs] == [x.name for x in reference.output_specs]
    if reference.job.artifact is None and (graph is None or same_names):
        return plain
    if graph and same_names and _is_taskless(reference) and _declares_the_same(reference, graph):
        return plain
    reader = OutputReader(reference, Probe.of(reference), what, graph)
    feedings = list(plain.feeding.rivals(graph, reader.probe.feeds)) if takes_images else [plain.feeding]
    feeding, reading = _best_of(feedings, reader, run, plain.batch or 1)
    if reading.stage != "engine" and reading.error > _RECOGNISED:
        reader = OutputReader(reference, Probe.surest(reference), what, graph)
        feeding, reading = _best_of(feedings, reader, run, plain.batch or 1)
    fed = replace(plain, feeding=feeding)
    return reader.adapter(fed, reading, lambda sample: run(fed.inputs([reference.feeds(sample)])))


def _best_of(
    feedings: list[Feeding], reader: "OutputReader", run: Callable[[Tensors], Tensors], slots: int
) -> tuple[Feeding, Reading]:
    best: tuple[Feeding, Reading] | None = None
    for feeding in feedings:
        outputs = run(feeding([reader.probe.feeds]))
        try:
            reading = reader.read(outputs, slots)
        except InputError:
            if best is None:
                raise
            continue
        if best is None or _is_clearly_better(reading, best[1]):
            best = feeding, reading
        if best[1].error < EXACT:
            break
    assert best is not None
    return best


def reading_at(
    reference: Reference,
    adapter: Adapter,
    size: tuple[int, int],
    specs: tuple[TensorSpec, ...],
    outputs: Tensors,
    slots: int,
) -> Reading:
    """For another input size, at which the reference outputs `specs`. Slot 0 of `outputs` is the first sample's."""
    if isinstance(usual := adapter.reading, Named):
        return Named(specs, "it", usual.sources)
    resized = Reference(replace(reference.job, options=reference.job.options | {"imgsz": list(size)}))
    sample = reference.samples[0]
    reading = OutputReader(resized, Probe(sample, resized.trace(sample)), "it").read(outputs, slots)
    if reading.stage != usual.stage:
        raise unlike("it", outputs, specs)
    return reading


def _declares_the_same(reference: Reference, graph: Graph) -> bool:
    pairs = zip(graph.outputs, reference.example_outputs.values(), strict=True)
    return all(spec.accepts(array.shape) for spec, array in pairs)


def _is_taskless(reference: Reference) -> bool:
    return not reference.pipeline.after and not isinstance(reference.pipeline.before, Preprocess)


def _is_clearly_better(reading: Reading, other: Reading) -> bool:
    return reading.error < min(_CLEARLY_BETTER * other.error, _RECOGNISED)


class OutputReader:
    """Finds how outputs that were made from `probe` are to be read. `decoded`: the user's decoding is checked too."""

    def __init__(
        self, reference: Reference, probe: Probe, what: str, graph: Graph | None = None, decoded: bool = False
    ) -> None:
        self._reference, self.probe, self._what, self._graph = reference, probe, what, graph
        self._pipeline, self._decoded = reference.pipeline, decoded

    def read(self, outputs: Tensors, slots: int = 1, by_value: bool = True) -> Reading:
        """The plainest reading that gives the reference's outputs. Without `by_value`, their order is a promise."""
        specs = self._reference.output_specs
        with np.errstate(all="ignore"):
            named = read_named(specs, outputs, self.probe.outputs, self._what, by_value)
            if named and self._is_enough(named):
                named.require_batch(outputs, slots)
                return self._in_own_shapes(named, outputs, slots)
            found = self._of_other_shapes(outputs, slots)
        if found is None:
            self._reference.require_family(specs_of(outputs), self._what)
            raise unlike(self._what, outputs, specs)
        return found

    def _is_enough(self, named: Named) -> bool:
        """Whether the stages after the engine can do without the outputs that are missing."""
        if isinstance(getattr(self._pipeline, "head", None), ObjectnessHead):
            return self._reference.output_specs[0].name not in named.missing
        return not named.missing or not self._pipeline.after

    def _in_own_shapes(self, named: Named, outputs: Tensors, slots: int) -> Reading:
        """A file with the reference's shapes passes for its plain export, so it is allowed fewer conventions."""
        if not self._pipeline.after or named.error < EXACT / 1000:
            return named
        assert named.sources
        own = {name: outputs[name] for name in named.sources.values()}
        wanted = {name: self.probe.outputs[name] for name in named.sources}
        fields = Fields(self._reference, Ending.of_outputs(wanted), strict=True)
        found = cover(fields, own, slots)
        # A part that a fault has ruined is read as it is, so that the other parts keep their conventions.
        if found and any(p.field.convention.words for p in found.pieces):
            ruined = {p.field.role for p in found.pieces if p.error > _RECOGNISED}
            fields.all = [field for field in fields.all if not (field.convention.words and field.role in ruined)]
            found = cover(fields, own, slots) if ruined else found
        if (
            found
            and any(p.field.role == "boxes" and p.error > _RECOGNISED for p in found.pieces)
            and self._inner_fields
        ):
            undecoded = cover(self._inner_fields, own, slots)
            found = undecoded if undecoded and any(piece.field.raw for piece in undecoded.pieces) else found
        changed = [p for p in found.pieces if p.field.convention.words or p.field.raw] if found else []
        # A detector whose only difference is logits has lost its Sigmoid, for all that its user's code can tell.
        lost_sigmoid = hasattr(self._pipeline, "head") and all(p.field.convention is BEFORE_SIGMOID for p in changed)
        if changed and lost_sigmoid and not self._decoded:
            return named
        if found is None or not changed or any(piece.error > _RECOGNISED for piece in changed):
            named.error = found.error if found and not changed else max(named.error, found.error if found else 0)
            return named
        found.unused, found.missing = named.unused, named.missing
        return found

    def _of_other_shapes(self, outputs: Tensors, slots: int) -> Reading | None:
        if any(None in spec.shape for spec in self._reference.output_specs):
            return None
        suppresses = self._graph is not None and suppression_in(self._graph) is not None
        if suppresses and (final := self._as_rows(outputs, slots)):
            return final
        near = cover(self._outer_fields, outputs, slots)
        if near and all(piece.error < EXACT for piece in near.pieces):
            return near
        if near is None and (final := self._as_rows(outputs, slots)):
            return final
        inner = cover(fields, outputs, slots) if (fields := self._inner_fields) else None
        found: Assembly | None = inner if inner and (near is None or _is_clearly_better(inner, near)) else near
        # A detector's shapes are evidence enough. Those of another network may well fit by chance.
        believed = found and (hasattr(self._pipeline, "head") or found.error < _RECOGNISED)
        return found if believed else None

    def _as_rows(self, outputs: Tensors, slots: int) -> Reading | None:
        before = self._pipeline.before
        if rows.STAGE not in self._pipeline.order or not isinstance(before, Preprocess):
            return None
        found = rows.read_rows(self.probe, outputs, slots, before.size, getattr(self._pipeline, "columns", PLAIN))
        if found is None or (len(found.untouched) < len(self.probe.outputs) - 1 and "masks" in self._pipeline.order):
            return None
        return found

    @cached_property
    def _outer_fields(self) -> Fields:
        return Fields(self._reference, Ending.of_outputs(self._needed))

    @cached_property
    def _inner_fields(self) -> Fields | None:
        try:
            ending = Ending.of_graph(self._reference.graph, self._reference.graph_feeds(self.probe.feeds))
        except ParityError:  # A reference that cannot be exported still has its outputs.
            return None
        ending.outputs = list(self._needed)
        return Fields(self._reference, ending)

    @property
    def _needed(self) -> Tensors:
        """Some exports with anchor boxes add their raw maps, which no stage reads."""
        only_first = isinstance(getattr(self._pipeline, "head", None), ObjectnessHead)
        return dict(list(self.probe.outputs.items())[: 1 if only_first else None])

    def adapter(self, plain: Adapter, reading: Reading, outputs_of: Callable[[Sample], Tensors]) -> Adapter:
        """`plain` with this reading, and with the thresholds of the NMS that the outputs have been through."""
        if not isinstance(reading, rows.Rows):
            return replace(plain, reading=reading)
        shown = nms_settings(self._graph) if self._graph else {}
        found = shown or fit_thresholds(self._reference, lambda sample: reading(outputs_of(sample), 0)[rows.STAGE])
        if reading.is_padded:
            most = found.get("nms", {}).get("max_detections", reading.capacity)
            found["nms"] = found.get("nms", {}) | {"max_detections": min(most, reading.capacity)}
        reading.words = [f"it holds NMS{_in_words(found, fitted=not shown)}", *reading.words]
        # Accuracy is measured on what the file lets through, on both sides.
        return replace(plain, reading=reading, settings=found | {"gate": dict(found.get("decode", {}))})


def _in_words(settings: dict[str, Any], fitted: bool) -> str:
    given = settings.get("decode", {}) | settings.get("nms", {})
    words = {"score_threshold": "score above {}", "iou_threshold": "IoU {}", "max_detections": "at most {} boxes"}
    words |= {"class_agnostic": "across classes", "multi_label": "several classes for a box"}
    found = [text.format(given[key]) for key, text in words.items() if given.get(key)]
    return f" ({'going by its detections: ' * fitted}{', '.join(found)})" if found else ""
